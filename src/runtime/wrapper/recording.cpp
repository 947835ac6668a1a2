#include "runtime/wrapper/recording.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/optim/optimizer.h>

#include "check/record/aten_tensors.hpp"
#include "rankwise/mark.hpp"
#include "runtime/mesh/native_trace.hpp"
#include "tensor/aten/dtype.hpp"

namespace rankwise {
namespace runtime {
namespace {

using check::ActiveCall;

thread_local std::optional<std::int64_t> current_block;

struct Name {
  int model = -1;
  std::string path{};
};

using Nodes = std::vector<const torch::autograd::Node*>;

Nodes nodes_of(const Tensors& tensors) {
  Nodes nodes;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.grad_fn()) {
      nodes.push_back(tensor.grad_fn().get());
    }
  }
  return nodes;
}

bool is_recordable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_meta() && !tensor.is_quantized();
}

std::string type_of(const torch::nn::Module& module) {
  const std::string& name = module.name();
  const std::string last = name.substr(name.rfind(':', name.find('<')) + 1);
  return last.ends_with("Impl") ? last.substr(0, last.size() - 4) : last;
}

check::LocalTensor local_part(const NamedParameter& named, const Tensors& locals) {
  const LocalParameter local(*named.parameter, locals);
  const check::Placement flat{.whole = named.parameter->shape, .held = {check::ranges_of(local.runs)}, .flat = true};
  return check::local_tensor(local.data, local.is_whole ? std::nullopt : std::optional(flat));
}

/// Names the modules of a C++ program, follows its calls, and passes its tensors to the recorder.
class Session {
 public:
  explicit Session(check::Recorder& recorder) : recorder_(recorder) {}

  /// The model and path of `root`. A model that is seen for the first time has its initial weights recorded.
  const Name& register_model(const Wrapper& root) {
    const auto known = names_.find(root.module.get());
    if (known != names_.end() && !known->second.first.expired()) {
      return known->second.second;
    }
    const int model = models_++;
    recorder_.record_model(model, type_of(*root.module));
    for (const auto& [path, module] : modules_of(root.module)) {
      if (auto& entry = names_[module.get()]; entry.first.expired()) {
        entry = {module, {model, path}};
      }
    }
    for (const NamedParameter& named : selected_parameters(root, /*trained_only=*/false)) {
      const check::LocalTensor values = local_part(named, named.parameter->values());
      recorder_.expect_weights({values}, {});
      recorder_.record_initial_weight(model, named.name, named.aliases, values);
    }
    return names_[root.module.get()].second;
  }

  Tensors call(const Wrapper& wrapper, const Tensors& inputs, const std::function<Tensors()>& run) {
    const std::optional<ActiveCall> call = open(wrapper, wrapper.mesh->is_training(), inputs);
    Tensors outputs = within(call, run);
    close(call, wrapper, outputs);
    return outputs;
  }

  Tensors stage(const Wrapper& root, const StagePlace& place, const Tensors& arguments,
                const std::function<Tensors()>& run) {
    std::optional<ActiveCall>& call = staged_calls_[place.microbatch];
    call = place.is_first_here ? open(root, place.trains, arguments) : call;
    Tensors outputs = within(call, run);
    if (Tensors none; place.is_last_here) {
      close(call, root, place.ends_model ? outputs : none);
    }
    return outputs;
  }

  void link_copies(const Tensors& outputs, const Tensors& inputs) {
    const std::set<int> sources = nearest_calls(nodes_of(outputs));
    std::ranges::for_each(nodes_of(inputs), [&](const auto* node) { producers_[node->sequence_nr()] = sources; });
  }

  void mark(const std::string& name, const at::Tensor& tensor) {
    if (!paused_ && current_block != MarksIn::kTrial) {
      const Name full{-1, current_block ? fmt::format("{} (block {})", name, *current_block) : name};
      if (recorder_.admit_pass(full.model, full.path, /*training=*/true)) {
        end(begin(full), "mark", {tensor});
      }
    }
  }

  bool clip(const Wrapper& root) {
    if (recorder_.is_unclipped_iteration()) {
      return false;
    }
    if (const int model = register_model(root).model; clipped_models_.insert(model).second) {
      for (const NamedParameter& named : selected_parameters(root, /*trained_only=*/true)) {
        add_gradient(model, named, /*held=*/true, /*unclipped=*/true);
      }
    }
    return true;
  }

  void step(const Wrapper& root, const torch::optim::Optimizer& optimizer, const std::function<void()>& update) {
    std::set<const c10::TensorImpl*> held;
    std::vector<double> rates;
    for (const auto& group : optimizer.param_groups()) {
      std::ranges::transform(group.params(), std::inserter(held, held.end()), &at::Tensor::unsafeGetTensorImpl);
      rates.push_back(group.options().get_lr());
    }
    const auto is_held = [&](const NamedParameter& named) {
      return held.contains(named.parameter->blocks.front().tensor.unsafeGetTensorImpl());
    };
    const int model = register_model(root).model;
    const std::vector<NamedParameter> trained = selected_parameters(root, /*trained_only=*/true);
    for (const NamedParameter& named : trained) {
      add_gradient(model, named, is_held(named), /*unclipped=*/false);
    }
    update();
    for (const NamedParameter& named : trained) {
      recorder_.record_state(check::Role::kUpdated, model, named.name, is_held(named),
                             local_part(named, named.parameter->values()));
    }
    recorder_.record_step("optimizer", rates, model);
    recorder_.next_step(model);
    recorder_.next_iteration();
    producers_.clear();
    clipped_models_.clear();
    if (recorder_.has_all_steps()) {
      recorder_.end(/*stopped=*/true);
      // No rank may exit before every rank has ended its log.
      root.mesh->all_reduce(at::zeros({1}), c10d::ReduceOp::SUM);
      recorder_.request_job_end();
      exit_without_cleanup(0);
    }
  }

 private:
  /// The parameters of `root` that are on this rank and that the globs select.
  [[nodiscard]] std::vector<NamedParameter> selected_parameters(const Wrapper& root, bool trained_only) const {
    std::vector<NamedParameter> all = parameters_of(*root.module, *root.mesh);
    std::erase_if(all, [&](const NamedParameter& named) {
      return !named.parameter->is_on(*root.mesh) || !recorder_.selects(named.name, named.aliases) ||
             (trained_only && !named.parameter->blocks.front().tensor.requires_grad());
    });
    return all;
  }

  /// Empty for a call that is not to be recorded.
  std::optional<ActiveCall> open(const Wrapper& wrapper, bool training, const Tensors& inputs) {
    const Name& name = register_model(wrapper);
    if (paused_ || (stack_.empty() && !recorder_.admit_pass(name.model, name.path, training))) {
      return std::nullopt;
    }
    ActiveCall call = begin(name);
    call.staged = wrapper.stages != nullptr;
    if (stack_.empty()) {
      add_activations(check::Role::kInput, call, inputs);
    }
    return call;
  }

  Tensors within(const std::optional<ActiveCall>& call, const std::function<Tensors()>& run) {
    if (!call) {
      const auto resume = c10::make_scope_exit([&, was = std::exchange(paused_, true)] { paused_ = was; });
      return run();
    }
    stack_.push_back(*call);
    const auto pop = c10::make_scope_exit([&] { stack_.pop_back(); });
    return run();
  }

  void close(const std::optional<ActiveCall>& call, const Wrapper& wrapper, Tensors& outputs) {
    if (!call) {
      return;
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (is_recordable(outputs[i]) && outputs[i].is_floating_point()) {
        const std::string slot = std::to_string(i);
        adds_noise() ? add_noise(*call, slot, outputs[i]) : hook_output_gradient(*call, slot, outputs[i]);
      }
    }
    end(*call, type_of(*wrapper.module), outputs);
  }

  ActiveCall begin(const Name& name) {
    return recorder_.begin_call(name.model, name.path, stack_.empty() ? nullptr : &stack_.back());
  }

  void end(const ActiveCall& call, const std::string& type, const Tensors& outputs) {
    if (recorder_.selects_outputs(call)) {
      add_activations(check::Role::kOutput, call, outputs);
    }
    recorder_.end_call(call, type, nearest_calls(nodes_of(outputs)), at::GradMode::is_enabled());
    std::ranges::for_each(nodes_of(outputs), [&](const auto* node) { producers_[node->sequence_nr()] = {call.id}; });
  }

  /// The nearest recorded calls on which the `pending` nodes depend.
  [[nodiscard]] std::set<int> nearest_calls(Nodes pending) const {
    std::set<const torch::autograd::Node*> seen{nullptr};
    std::set<int> found;
    while (!pending.empty()) {
      const auto* node = pending.back();
      pending.pop_back();
      if (!seen.insert(node).second) {
        continue;
      }
      if (const auto producer = producers_.find(node->sequence_nr()); producer != producers_.end()) {
        found.insert(producer->second.begin(), producer->second.end());
      } else {
        std::ranges::for_each(node->next_edges(), [&](const auto& edge) { pending.push_back(edge.function.get()); });
      }
    }
    return found;
  }

  void add_activations(check::Role role, const ActiveCall& call, const Tensors& tensors) {
    for (size_t slot = 0; slot < tensors.size(); ++slot) {
      if (is_recordable(tensors[slot])) {
        recorder_.record_activation(role, call, std::to_string(slot), check::local_tensor(tensors[slot]),
                                    static_cast<bool>(tensors[slot].grad_fn()));
      }
    }
  }

  void add_gradient(int model, const NamedParameter& named, bool held, bool unclipped) {
    const Tensors locals = named.parameter->gradients();
    for (size_t i = 0; i < locals.size() && adds_noise(); ++i) {
      perturb(locals[i], recorder_.gradient_seed(model, named.name, unclipped, named.parameter->blocks[i].index));
    }
    recorder_.record_gradient(model, named.name, held, unclipped,
                              locals.empty() ? std::nullopt : std::optional(local_part(named, locals)));
  }

  [[nodiscard]] bool adds_noise() const { return recorder_.settings().noise_seed != 0; }

  /// The noise has the size of the coarsest dtype so far: under mixed precision a float32 gradient is no more exact.
  void perturb(const at::Tensor& data, std::uint64_t seed) {
    if (const auto own = tensor::dtype_of(data.scalar_type()); own && tensor::is_floating(*own)) {
      coarsest_ = tensor::unit_roundoff(*own) > tensor::unit_roundoff(coarsest_) ? *own : coarsest_;
      check::perturb_tensor(data, data.dim() == 0 ? *own : coarsest_, seed, recorder_.settings().noise_units);
    }
  }

  void add_noise(const ActiveCall& call, const std::string& slot, at::Tensor& output) {
    // The output may be a view of an input or a weight, which must not change.
    output = output.clone();
    perturb(output, recorder_.output_seed(call, slot, /*of_gradient=*/false));
    if (output.grad_fn()) {
      output.register_hook([this, call, slot](const at::Tensor& gradient) {
        at::Tensor noisy = gradient.defined() ? gradient.clone() : gradient;
        noisy.defined() ? perturb(noisy, recorder_.output_seed(call, slot, /*of_gradient=*/true)) : void();
        return noisy;
      });
    }
  }

  /// No reduction has touched the gradient of a model's output, so it tells which rank's loss is the wrong one.
  void hook_output_gradient(const ActiveCall& call, const std::string& slot, const at::Tensor& output) {
    if (stack_.empty() && output.grad_fn()) {
      output.register_hook([this, call, slot](const at::Tensor& gradient) {
        recorder_.record_backward(call);
        if (is_recordable(gradient)) {
          recorder_.record_output_gradient(call, slot, check::local_tensor(gradient));
        }
      });
    }
  }

  check::Recorder& recorder_;
  std::map<const torch::nn::Module*, std::pair<std::weak_ptr<torch::nn::Module>, Name>> names_;
  std::map<std::uint64_t, std::set<int>> producers_;  ///< From a node's sequence number to the calls that made it.
  std::map<int, std::optional<ActiveCall>> staged_calls_;
  std::set<int> clipped_models_;  ///< Of this iteration.
  std::vector<ActiveCall> stack_;
  tensor::DType coarsest_ = tensor::DType::kF64;
  int models_ = 0;
  bool paused_ = false;
};

Session* session() {
  static std::optional<Session> instance =
      native_trace() == nullptr ? std::nullopt : std::optional<Session>(std::in_place, *native_trace());
  return instance ? &*instance : nullptr;
}

}  // namespace

MarksIn::MarksIn(std::int64_t block) : outer_(std::exchange(current_block, block)) {}
MarksIn::~MarksIn() { current_block = outer_; }

void record_model(const Wrapper& root) {
  if (session() != nullptr) {
    session()->register_model(root);
  }
}

Tensors record_call(const Wrapper& wrapper, const Tensors& inputs, const std::function<Tensors()>& call) {
  return session() == nullptr ? call() : session()->call(wrapper, inputs, call);
}

Tensors record_stage(const Wrapper& root, const StagePlace& place, const Tensors& arguments,
                     const std::function<Tensors()>& call) {
  return session() == nullptr ? call() : session()->stage(root, place, arguments, call);
}

void record_copies(const Tensors& outputs, const Tensors& inputs) {
  if (session() != nullptr) {
    session()->link_copies(outputs, inputs);
  }
}

bool record_clipping(const Wrapper& root) { return session() == nullptr || session()->clip(root); }

void record_step(const Wrapper& root, const torch::optim::Optimizer& optimizer, const std::function<void()>& update) {
  session() == nullptr ? update() : session()->step(root, optimizer, update);
}

}  // namespace runtime

void mark(const std::string& name, const at::Tensor& tensor) {
  if (runtime::session() != nullptr) {
    runtime::session()->mark(name, tensor);
  }
}

}  // namespace rankwise
