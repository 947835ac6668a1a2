#include "runtime/trainer/executor.hpp"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/pipeline/schedule/inference.hpp"
#include "runtime/trainer/backward.hpp"
#include "runtime/trainer/courier.hpp"
#include "runtime/trainer/gatherer.hpp"
#include "runtime/trainer/random.hpp"
#include "runtime/trainer/recording.hpp"
#include "runtime/trainer/reducer.hpp"
#include "runtime/trainer/stages.hpp"

// Every layer has an autograd graph of its own and gets copies of its inputs, on one rank too, and the state of the
// random numbers travels with them. So it makes no difference to a layer where the stages begin.
namespace rankwise::parallel {
namespace {

using Kind = Action::Kind;

constexpr int kResultsChannel = 0;  // No parcel goes forward into stage 0.
int channel_into(int stage, Kind kind) { return (2 * stage) + (kind == Kind::kForward ? 0 : 1); }

Tensors all_of(const Arguments& arguments) {
  Tensors all = arguments.positional;
  std::ranges::for_each(arguments.named, [&](const auto& each) { all.push_back(each.second); });
  return all;
}

Sizes versions_of(const Arguments& arguments) {
  Sizes versions;
  for (const at::Tensor& tensor : all_of(arguments)) {
    versions.push_back(tensor.defined() && !tensor.is_inference() ? tensor._version() : 0);
  }
  return versions;
}

class Executor {
 public:
  /// With no `step`, only forward passes can be run, and the microbatches are numbered from `first`.
  Executor(const Wrapper& model, const Schedule& schedule, const StepOfStages* step,
           std::function<Arguments(std::int64_t)> arguments, std::int64_t first = 0)
      : model_(model),
        mesh_(*model.mesh),
        stages_(*model.stages),
        schedule_(schedule),
        step_(step),
        make_arguments_(std::move(arguments)),
        first_(first),
        key_(step == nullptr ? mesh_.random_key : step->key) {
    for (const int layer : stages_.layers_on(rank_)) {
      reducers_.try_emplace(layer, stages_.layers[layer].buckets, layer);
    }
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      last_own_stage_ = schedule.rank_of(stage) == rank_ ? stage : last_own_stage_;
    }
  }

  /// The last stage's results, or its loss, for each turn. Without a step, every rank gets them.
  std::vector<Tensors> run() && {
    TORCH_CHECK(!stages_.is_cut_short, "Pipeline: an exception has ended an earlier call half-way, so the ranks are ",
                "out of step; start the job again");
    stages_.is_cut_short = schedule_.ranks() > 1;
    for (const auto& [kind, stage, turn] : schedule_.actions(rank_)) {
      kind == Kind::kForward ? forward(stage, turn) : backward(kind, stage, turn);
    }
    if (step_ == nullptr) {
      share_results();
    }
    courier_.finish();
    stages_.is_cut_short = false;
    return std::move(results_);
  }

 private:
  /// One microbatch in one layer, from its forward pass to the end of its backward pass.
  struct Flight {
    Backward backward;
    Gatherer::Pass pass;
  };

  [[nodiscard]] bool is_last(int stage) const { return stage + 1 == schedule_.stages(); }
  [[nodiscard]] std::int64_t number_of(int turn) const {
    return step_ == nullptr ? first_ + turn : microbatch_at(turn, mesh_);
  }

  [[nodiscard]] std::pair<int, int> layers_of(int stage) const {
    const auto [first, end] = std::ranges::equal_range(stages_.stage_of, stage);
    return {first - stages_.stage_of.begin(), end - stages_.stage_of.begin()};
  }

  void forward(int stage, int turn) {
    const bool begins = !arguments_.contains(turn);
    const Arguments& arguments = begins ? begin_turn(turn) : arguments_[turn];
    const Sizes versions = versions_of(arguments);
    Tensors values = stage == 0 ? parcel_of(arguments.positional) : receive_forward(stage);
    const auto body = [&] {
      mesh_.gatherer->within(stages_.units[stage],
                             [&] { values = through(stage, turn, std::move(values), arguments); });
      return std::move(values);
    };
    const bool ends = stage == last_own_stage_;
    values = record_stage(model_, {turn, step_ != nullptr, begins, ends, is_last(stage)}, all_of(arguments), body);
    is_last(stage) ? conclude(turn, values, arguments) : send_forward(std::move(values), stage + 1);
    TORCH_CHECK(versions == versions_of(arguments),
                "Pipeline: a named argument was changed in place, which the layers on other ranks would not see");
    if (ends) {
      arguments_.erase(turn);
    }
  }

  const Arguments& begin_turn(int turn) {
    mesh_.random_key = subkey(key_, number_of(turn));
    generators_.seed(mesh_.random_key);
    Arguments& arguments = arguments_[turn] = make_arguments_(number_of(turn));
    const auto wants_gradient = [](const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); };
    TORCH_CHECK_VALUE(step_ == nullptr || std::ranges::none_of(all_of(arguments), wants_gradient),
                      "Pipeline: an argument requires a gradient, which nothing would reduce; detach it, or compute it "
                      "in a layer");
    // The caller may fill the same tensors for the next microbatch, which some schedules begin before this one ends.
    for (auto& [name, tensor] : arguments.named) {
      tensor = tensor.defined() ? tensor.clone() : tensor;
    }
    return arguments;
  }

  void send_forward(Tensors parcel, int stage) {
    std::ranges::move(generators_.states(), std::back_inserter(parcel));
    parcel.push_back(at::scalar_tensor(static_cast<std::int64_t>(mesh_.random_key), at::kLong));
    courier_.send(std::move(parcel), schedule_.rank_of(stage), channel_into(stage, Kind::kForward));
  }

  Tensors receive_forward(int stage) {
    Tensors parcel = courier_.receive(schedule_.rank_of(stage - 1), channel_into(stage, Kind::kForward));
    mesh_.random_key = parcel.back().item<std::int64_t>();
    parcel.pop_back();
    generators_.take_states(parcel);
    return parcel;
  }

  /// From a parcel to the next, or to the last layer's own results.
  Tensors through(int stage, int turn, Tensors values, const Arguments& arguments) {
    Tensors outputs;
    for (auto [layer, end] = layers_of(stage); layer < end; ++layer) {
      const auto call = [&, at = layer] { outputs = call_layer(at, std::move(values), arguments); };
      const bool hands_on = layer + 1 < std::ssize(stages_.layers);
      if (step_ == nullptr) {
        call();
      } else {
        Flight& flight = flights_[{layer, turn}];
        for (const at::Tensor& value : values) {
          const bool wants_gradient = value.defined() && value.requires_grad();
          flight.backward.admit(wants_gradient ? value.requires_grad_(false) : value, wants_gradient);
        }
        record_handover(std::exchange(outputs, {}), values);
        mesh_.gatherer->forward(flight.pass, call);
        hands_on ? flight.backward.set_outputs(outputs) : void();
      }
      values = hands_on ? parcel_of(outputs) : outputs;
      if (hands_on && step_ != nullptr) {
        take_buffers(layer, turn);
      }
    }
    return values;
  }

  [[nodiscard]] Tensors call_layer(int index, Tensors inputs, const Arguments& arguments) const {
    const Stages::Layer& layer = stages_.layers[index];
    const size_t positional = inputs.size();
    for (const std::string& name : layer.named) {
      const auto found = arguments.named.find(name);
      TORCH_CHECK_VALUE(found != arguments.named.end(), "Pipeline: layer ", index, " takes \"", name,
                        "\", which is not among the microbatch's named arguments");
      inputs.push_back(found->second);
    }
    return layer.holder->in_unit(std::move(inputs), [&](const Tensors& given) {
      std::optional<Tensors> outputs = layer.forward(given);
      TORCH_CHECK_VALUE(outputs, fmt::format("Pipeline: layer {} cannot be called with the {} tensors of {} and {} "
                                             "named ones; it must take from 1 to 12 tensors",
                                             index, positional, index == 0 ? "the microbatch" : "the layer before",
                                             layer.named.size()));
      return *std::move(outputs);
    });
  }

  void take_buffers(int layer, int turn) {
    for (const at::Tensor& changed : step_->buffers.at(layer).take(number_of(turn))) {
      const auto users = stages_.buffer_layers.find(changed.unsafeGetTensorImpl());
      TORCH_CHECK(users == stages_.buffer_layers.end() || users->second.size() == 1,
                  fmt::format("Pipeline: layers {} share a buffer, so none may change it", users->second));
    }
  }

  void conclude(int turn, const Tensors& results, const Arguments& arguments) {
    if (step_ == nullptr) {
      return results_.push_back(parcel_of(results));
    }
    const int layer = static_cast<int>(stages_.layers.size()) - 1;
    Flight& flight = flights_.at({layer, turn});
    at::Tensor loss;
    mesh_.gatherer->forward(flight.pass, [&] { loss = step_->loss(results, arguments); });
    flight.backward.set_outputs({loss});
    take_buffers(layer, turn);
    results_.push_back({loss.detach()});
  }

  void backward(Kind kind, int stage, int turn) {
    Tensors gradients;
    if (kind != Kind::kBackwardWeight) {
      gradients = is_last(stage) ? Tensors{at::full_like(results_[turn].front(), step_->seed)}
                                 : courier_.receive(schedule_.rank_of(stage + 1), channel_into(stage, kind));
    }
    const auto [first, end] = layers_of(stage);
    for (int layer = end - 1; layer >= first; --layer) {
      gradients = parcel_of(back_through(kind, layer, turn, gradients));
    }
    if (kind != Kind::kBackwardWeight && stage > 0) {
      courier_.send(std::move(gradients), schedule_.rank_of(stage - 1), channel_into(stage - 1, kind));
    }
    mesh_.gatherer->rest();
    for (int layer = end - 1; layer >= first && kind != Kind::kBackwardInput; --layer) {
      reducers_.at(layer).settle();
    }
  }

  Tensors back_through(Kind kind, int layer, int turn, const Tensors& gradients) {
    Flight& flight = flights_.at({layer, turn});
    const Tensors& markers = flight.pass.markers;
    const bool reaches_weights = kind != Kind::kBackwardInput;
    const bool is_last_turn = turn + 1 == schedule_.microbatches();
    Tensors result;
    reaches_weights ? reducers_.at(layer).begin(is_last_turn) : void();
    step_->buffers.at(layer).revisit(number_of(turn), [&] {
      mesh_.gatherer->backward(flight.pass, reaches_weights, is_last_turn, [&] {
        if (kind == Kind::kBackwardWeight) {
          return flight.backward.weight_part(markers);
        }
        result = reaches_weights ? flight.backward.whole(gradients, markers)
                                 : flight.backward.input_part(gradients, markers);
      });
    });
    if (reaches_weights) {
      reducers_.at(layer).end();
      flights_.erase({layer, turn});
    }
    return result;
  }

  void share_results() {
    const int last = schedule_.rank_of(schedule_.stages() - 1);
    for (int turn = 0; turn < schedule_.microbatches(); ++turn) {
      for (int peer = 0; rank_ == last && peer < schedule_.ranks(); ++peer) {
        peer == last ? void() : courier_.send(results_[turn], peer, kResultsChannel);
      }
      rank_ == last ? void() : results_.push_back(courier_.receive(last, kResultsChannel));
    }
  }

  const Wrapper& model_;
  Context& mesh_;
  Stages& stages_;
  const Schedule& schedule_;
  const StepOfStages* step_;
  std::function<Arguments(std::int64_t)> make_arguments_;
  std::int64_t first_;
  std::uint64_t key_;
  int rank_ = mesh_.pp->getRank();
  int last_own_stage_ = 0;
  Courier courier_{mesh_};
  BorrowedGenerators generators_{mesh_.options.device};
  std::map<int, Reducer> reducers_;
  std::map<int, Arguments> arguments_;
  std::map<std::pair<int, int>, Flight> flights_;
  std::vector<Tensors> results_;
};

}  // namespace

Tensors train_by_stages(const Wrapper& model, const StepOfStages& step) {
  Tensors losses;
  for (const Tensors& result : Executor(model, model.stages->schedule, &step, step.arguments).run()) {
    losses.push_back(result.front());
  }
  return losses;
}

std::vector<Arguments> infer_by_stages(const Wrapper& model, const std::vector<Arguments>& microbatches) {
  Context& mesh = *model.mesh;
  TORCH_CHECK(!mesh.is_in_step, "Pipeline::forward cannot be called from within Trainer::accumulate");
  const at::NoGradGuard no_grad;
  const std::uint64_t key = mesh.random_key;
  const auto next_key = c10::make_scope_exit([&] { mesh.random_key = subkey(key, -1); });
  std::vector<Arguments> all;
  // In rounds, or the activations of all the microbatches could pile up before a slow stage.
  constexpr std::int64_t kRound = 64;
  for (std::int64_t first = 0; first < std::ssize(microbatches); first += kRound) {
    const auto count = static_cast<int>(std::min(kRound, std::ssize(microbatches) - first));
    const Schedule forward = schedule::forward_only(model.stages->schedule, count);
    mesh.random_key = key;
    for (Tensors& result : Executor(model, forward, nullptr, [&](auto at) { return microbatches[at]; }, first).run()) {
      all.push_back({std::move(result)});
    }
  }
  return all;
}

}  // namespace rankwise::parallel
