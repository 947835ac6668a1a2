#include "runtime/pipeline/stage_bucket.hpp"

#include <set>

namespace rankwise::runtime {
namespace {

void exchange_gradients(std::map<int, at::Tensor>& gradients, const Parameter& parameter, const Group& group) {
  std::set<int> peers;
  std::ranges::for_each(parameter.layers, [&](const auto& layer) { peers.insert(layer.second); });
  peers.erase(group->getRank());
  const at::Tensor like = gradients.begin()->second;
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  for (const auto& [layer, rank] : parameter.layers) {
    if (rank == group->getRank()) {
      Tensors own{gradients.at(layer)};
      std::ranges::for_each(peers, [&](int peer) { works.push_back(group->send(own, peer, kTiedWeightTag)); });
    } else {
      Tensors other{gradients[layer] = at::empty_like(like)};
      works.push_back(group->recv(other, rank, kTiedWeightTag));
    }
  }
  std::ranges::for_each(works, [](const auto& work) { work->wait(); });
}

}  // namespace

void StageBucket::place_on(int rank) {
  const NoGradScope no_grad;
  const Group& group = flat_.mesh().pp;
  const int own = group->getRank();
  if (std::ranges::count(ranks_, rank) > 0) {
    return;
  }
  ranks_.push_back(rank);
  const int source = ranks_.front();
  if (rank == source) {
    return own == rank ? void() : flat_.free();
  }
  if (own != source && own != rank) {
    return;
  }
  if (flat_.is_freed()) {
    flat_.allocate();
  }
  for (const at::Tensor& tensor : flat_.storage()) {
    Tensors one{tensor.variable_data()};
    (own == source ? group->send(one, rank, kTiedWeightTag) : group->recv(one, source, kTiedWeightTag))->wait();
  }
}

void sum_tied_gradients(TiedGradients tied, const std::vector<NamedParameter>& parameters, const MeshContext& mesh) {
  for (const NamedParameter& named : parameters) {
    for (const Block& block : named.parameter->blocks) {
      if (const auto entry = tied.extract(&block)) {
        std::map<int, at::Tensor>& gradients = entry.mapped();
        exchange_gradients(gradients, *named.parameter, mesh.pp);
        const at::Tensor sum = gradients.extract(gradients.begin()).mapped();
        std::ranges::for_each(gradients, [&](const auto& next) { sum.add_(next.second); });
        block.tensor.mutable_grad() = sum.to(block.tensor.scalar_type());
      }
    }
  }
}

}  // namespace rankwise::runtime
