#include "runtime/trainer/recording.hpp"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/function.h>
#include <torch/optim/optimizer.h>

#include "rankwise/mark.hpp"
#include "runtime/trainer/gatherer.hpp"
#include "runtime/trainer/holding.hpp"
#include "runtime/trainer/native_trace.hpp"
#include "tensor/aten/dtype.hpp"

namespace rankwise {
namespace parallel {
namespace {

using nlohmann::json;

constexpr int kMostPasses = 64;
constexpr std::int64_t kLargestOutputGradient = 1 << 22;

thread_local std::optional<std::int64_t> current_block;

struct Name {
  int model = -1;
  std::string path{};
};

struct Call {
  int id = 0;
  Name name{};
  std::string key{};
  bool is_staged = false;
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

std::vector<NamedParameter> own_parameters(const Wrapper& root) {
  std::vector<NamedParameter> all = parameters_of(*root.module, *root.mesh);
  std::erase_if(all, [&](const NamedParameter& named) { return !named.parameter->is_on(*root.mesh); });
  return all;
}

class Session {
 public:
  explicit Session(NativeTrace& trace) : trace_(trace) {}

  const Name& adopt(const Wrapper& root) {
    const auto known = names_.find(root.module.get());
    if (known != names_.end() && !known->second.first.expired()) {
      return known->second.second;
    }
    const int model = models_++;
    trace_.event("model", {{"id", model}, {"type", type_of(*root.module)}});
    for (const auto& [path, module] : modules_of(root.module)) {
      if (auto& entry = names_[module.get()]; entry.first.expired()) {
        entry = {module, {model, path}};
      }
    }
    for (const NamedParameter& named : own_parameters(root)) {
      add_parameter(fmt::format("initial/{}/{}", model, named.name), named, named.parameter->values(),
                    {{"role", "initial"}, {"model", model}, {"aliases", named.aliases}});
    }
    return names_[root.module.get()].second;
  }

  Tensors call(const Wrapper& wrapper, const Tensors& inputs, const std::function<Tensors()>& run) {
    const std::optional<Call> call = open(wrapper, wrapper.mesh->gatherer->is_training(), inputs);
    Tensors outputs = within(call, run);
    close(call, wrapper, outputs);
    return outputs;
  }

  Tensors stage(const Wrapper& root, const StagePlace& place, const Tensors& arguments,
                const std::function<Tensors()>& run) {
    std::optional<Call>& call = staged_calls_[place.turn];
    call = place.is_first_here ? open(root, place.trains, arguments) : call;
    Tensors outputs = within(call, run);
    if (Tensors none; place.is_last_here) {
      close(call, root, place.ends_model ? outputs : none);
    }
    return outputs;
  }

  void hand_over(const Tensors& outputs, const Tensors& inputs) {
    const std::set<int> sources = nearest_calls(nodes_of(outputs));
    std::ranges::for_each(nodes_of(inputs), [&](const auto* node) { producers_[node->sequence_nr()] = sources; });
  }

  void mark(const std::string& name, const at::Tensor& tensor) {
    if (!paused_ && current_block != MarksIn::kTrial) {
      const Name full{-1, current_block ? fmt::format("{} (block {})", name, *current_block) : name};
      if (has_room_for(full, true)) {
        end(begin(full), "mark", {tensor}, true);
      }
    }
  }

  bool clip(const Wrapper& root) {
    if (trace_.is_unclipped_round()) {
      return false;
    }
    const int model = adopt(root).model;
    if (counts_[fmt::format("{}/clippings/{}", trace_.round, model)]++ == 0) {
      for (const NamedParameter& named : own_parameters(root)) {
        if (named.parameter->pieces.front().tensor.requires_grad()) {
          add_parameter(fmt::format("{}/unclipped/{}/{}", trace_.round, model, named.name), named,
                        named.parameter->gradients(), {{"role", "gradient"}, {"model", model}, {"held", true}});
        }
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
    const int model = adopt(root).model;
    const auto add_all = [&](const std::string& role, Tensors (Parameter::*read)() const) {
      for (const NamedParameter& named : own_parameters(root)) {
        if (const at::Tensor& first = named.parameter->pieces.front().tensor; first.requires_grad()) {
          add_parameter(fmt::format("{}/{}/{}/{}", trace_.round, role, model, named.name), named,
                        (*named.parameter.*read)(),
                        {{"role", role}, {"model", model}, {"held", held.contains(first.unsafeGetTensorImpl())}});
        }
      }
    };
    add_all("gradient", &Parameter::gradients);
    update();
    add_all("updated", &Parameter::values);
    trace_.event("step", {{"step", steps_[model]}, {"kind", "optimizer"}, {"learning_rates", rates}});
    ++steps_[model];
    ++trace_.round;
    producers_.clear();
    if (std::ranges::all_of(steps_, [&](const auto& each) { return each.second >= trace_.steps(); })) {
      trace_.stop([&] { root.mesh->all_reduce(at::zeros({1}), c10d::ReduceOp::SUM); });
    }
  }

 private:
  /// Nothing for a call that is not to be recorded.
  std::optional<Call> open(const Wrapper& wrapper, bool training, const Tensors& inputs) {
    const Name& name = adopt(wrapper);
    if (paused_ || (stack_.empty() && !has_room_for(name, training))) {
      return std::nullopt;
    }
    Call call = begin(name);
    call.is_staged = wrapper.stages != nullptr;
    if (stack_.empty()) {
      add_tensors(call, "input", inputs);
    }
    return call;
  }

  Tensors within(const std::optional<Call>& call, const std::function<Tensors()>& run) {
    if (!call) {
      const auto resume = c10::make_scope_exit([&, was = std::exchange(paused_, true)] { paused_ = was; });
      return run();
    }
    stack_.push_back(call->id);
    const auto pop = c10::make_scope_exit([&] { stack_.pop_back(); });
    return run();
  }

  void close(const std::optional<Call>& call, const Wrapper& wrapper, Tensors& outputs) {
    if (!call) {
      return;
    }
    for (size_t slot = 0; slot < outputs.size(); ++slot) {
      if (is_recordable(outputs[slot]) && outputs[slot].is_floating_point()) {
        trace_.adds_noise() ? add_noise(*call, slot, outputs[slot]) : follow_gradient(*call, slot, outputs[slot]);
      }
    }
    end(*call, type_of(*wrapper.module), outputs, stack_.empty() || trace_.wants(call->name.path));
  }

  bool has_room_for(const Name& name, bool training) {
    const int count = ++counts_[fmt::format("{}/passes/{}/{}/{}", trace_.round, name.model, name.path, training)];
    if (training && count > kMostPasses) {
      trace_.notice("passes_left_out");
    }
    return count <= (training ? kMostPasses : trace_.steps());
  }

  Call begin(const Name& name) {
    const std::string stem = fmt::format("{}/call/{}/{}", trace_.round, name.model, name.path);
    return {calls_++, name, fmt::format("{}#{}", stem, counts_[stem]++)};
  }

  void end(const Call& call, const std::string& type, const Tensors& outputs, bool keeps_outputs) {
    if (keeps_outputs) {
      add_tensors(call, "output", outputs);
    }
    trace_.event("call", {{"id", call.id},
                          {"parent", stack_.empty() ? -1 : stack_.back()},
                          {"pass", stack_.empty() ? call.id : stack_.front()},
                          {"model", call.name.model},
                          {"name", call.name.path},
                          {"type", type},
                          {"sources", sources_of(outputs, call.id)},
                          {"grad", at::GradMode::is_enabled()},
                          {"staged", call.is_staged},
                          {"mark", call.name.model < 0}});
  }

  /// Later walks end at this call.
  std::set<int> sources_of(const Tensors& outputs, int call) {
    std::set<int> found = nearest_calls(nodes_of(outputs));
    std::ranges::for_each(nodes_of(outputs), [&](const auto* node) { producers_[node->sequence_nr()] = {call}; });
    return found;
  }

  /// Those that the nodes depend on.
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

  void add_tensors(const Call& call, const std::string& role, const Tensors& tensors) {
    for (size_t slot = 0; slot < tensors.size(); ++slot) {
      if (is_recordable(tensors[slot])) {
        trace_.tensor(fmt::format("{}/{}/{}", call.key, role, slot), tensors[slot],
                      {{"role", role},
                       {"model", call.name.model},
                       {"name", call.name.path},
                       {"call", call.id},
                       {"slot", std::to_string(slot)},
                       {"computed", static_cast<bool>(tensors[slot].grad_fn())}});
      }
    }
  }

  void add_parameter(const std::string& key, const NamedParameter& named, const Tensors& locals, json fields) {
    const auto wanted = [&](const std::string& name) { return trace_.wants(name); };
    if (!wanted(named.name) && std::ranges::none_of(named.aliases, wanted)) {
      return;
    }
    fields["name"] = named.name;
    if (locals.empty()) {
      fields["key"] = key;
      return trace_.event("tensor", fields);
    }
    for (size_t i = 0; i < locals.size() && fields["role"] == "gradient"; ++i) {
      perturb(locals[i], fmt::format("{}#{}", key, named.parameter->pieces[i].block));
    }
    const Holding holding(*named.parameter, locals);
    if (!holding.is_whole) {
      fields["placement"] = {{"whole", named.parameter->shape}, {"flat", true}, {"held", json::array({holding.runs})}};
    }
    trace_.tensor(key, holding.data, fields);
  }

  /// By the coarsest dtype seen so far: under mixed precision a float32 gradient is no more exact than that.
  void perturb(const at::Tensor& data, const std::string& key) {
    if (const auto own = tensor::dtype_of(data.scalar_type()); own && tensor::is_floating(*own)) {
      coarsest_ = tensor::unit_roundoff(*own) > tensor::unit_roundoff(coarsest_) ? *own : coarsest_;
      trace_.perturb(data, data.dim() == 0 ? *own : coarsest_, key);
    }
  }

  void add_noise(const Call& call, size_t slot, at::Tensor& output) {
    const std::string key = fmt::format("{}/{}/{}", call.name.model, call.name.path, slot);
    // It may be a view of something older, which is not ours to change.
    output = output.clone();
    perturb(output, key);
    if (output.grad_fn()) {
      output.register_hook([this, key](const at::Tensor& gradient) {
        at::Tensor moved = gradient.defined() ? gradient.clone() : gradient;
        moved.defined() ? perturb(moved, key + "/gradient") : void();
        return moved;
      });
    }
  }

  /// No reduction has touched the gradient of a model's output, so it tells which rank's loss is the wrong one.
  void follow_gradient(const Call& call, size_t slot, const at::Tensor& output) {
    if (stack_.empty() && output.grad_fn()) {
      output.register_hook([this, call, slot](const at::Tensor& gradient) {
        trace_.event("backward", {{"pass", call.id}});
        if (is_recordable(gradient) && gradient.numel() <= kLargestOutputGradient) {
          trace_.tensor(fmt::format("{}/output/{}/gradient", call.key, slot), gradient,
                        {{"role", "output_gradient"}, {"name", call.name.path}});
        }
      });
    }
  }

  NativeTrace& trace_;
  std::map<const torch::nn::Module*, std::pair<std::weak_ptr<torch::nn::Module>, Name>> names_;
  std::map<std::string, int> counts_;
  std::map<std::uint64_t, std::set<int>> producers_;  ///< From a node's sequence number to the calls that made it.
  std::map<int, std::optional<Call>> staged_calls_;
  std::map<int, int> steps_;
  std::vector<int> stack_;
  tensor::DType coarsest_ = tensor::DType::kF64;
  int models_ = 0;
  int calls_ = 0;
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
    session()->adopt(root);
  }
}

Tensors record_call(const Wrapper& wrapper, const Tensors& inputs, const std::function<Tensors()>& call) {
  return session() == nullptr ? call() : session()->call(wrapper, inputs, call);
}

Tensors record_stage(const Wrapper& root, const StagePlace& place, const Tensors& arguments,
                     const std::function<Tensors()>& call) {
  return session() == nullptr ? call() : session()->stage(root, place, arguments, call);
}

void record_handover(const Tensors& outputs, const Tensors& inputs) {
  if (session() != nullptr) {
    session()->hand_over(outputs, inputs);
  }
}

bool record_clipping(const Wrapper& root) { return session() == nullptr || session()->clip(root); }

void record_step(const Wrapper& root, const torch::optim::Optimizer& optimizer, const std::function<void()>& update) {
  session() == nullptr ? update() : session()->step(root, optimizer, update);
}

}  // namespace parallel

void mark(const std::string& name, const at::Tensor& tensor) {
  if (parallel::session() != nullptr) {
    parallel::session()->mark(name, tensor);
  }
}

}  // namespace rankwise
