#include "runtime/trainer/ties.hpp"

#include <set>

namespace rankwise::parallel {
namespace {

void exchange(std::map<int, at::Tensor>& gradients, const Parameter& parameter, const Group& group) {
  std::set<int> peers;
  std::ranges::for_each(parameter.layers, [&](const auto& layer) { peers.insert(layer.second); });
  peers.erase(group->getRank());
  const at::Tensor like = gradients.begin()->second;
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  for (const auto& [layer, rank] : parameter.layers) {
    if (rank == group->getRank()) {
      Tensors own{gradients.at(layer)};
      std::ranges::for_each(peers, [&](int peer) { works.push_back(group->send(own, peer, kTieTag)); });
    } else {
      Tensors other{gradients[layer] = at::empty_like(like)};
      works.push_back(group->recv(other, rank, kTieTag));
    }
  }
  std::ranges::for_each(works, [](const auto& work) { work->wait(); });
}

}  // namespace

void sum_tied_gradients(const std::vector<NamedParameter>& parameters, const Context& mesh) {
  for (const NamedParameter& named : parameters) {
    for (Piece& piece : named.parameter->pieces) {
      if (auto gradients = std::exchange(piece.tied_gradients, {}); !gradients.empty()) {
        exchange(gradients, *named.parameter, mesh.pp);
        const at::Tensor sum = gradients.extract(gradients.begin()).mapped();
        std::ranges::for_each(gradients, [&](const auto& next) { sum.add_(next.second); });
        piece.tensor.mutable_grad() = sum.to(piece.tensor.scalar_type());
      }
    }
  }
}

}  // namespace rankwise::parallel
