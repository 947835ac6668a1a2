#include "operators/judge/interception.hpp"

#include <ATen/SequenceNumber.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>
#include <pthread.h>
#include <torch/library.h>

#include <atomic>

#include "operators/judge/judgement.hpp"
#include "operators/judge/module_trace.hpp"
#include "operators/judge/sampling.hpp"

namespace rankwise::operators {
namespace {

// At this key autograd, autocast, tensor subclasses and dispatch modes have run, on every thread and for every device.
// PyTorch has taken the key's one fallback, so ours is registered for each operator.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;

struct Process {
  explicit Process(const Settings& settings) : ledger(settings.folder) {}

  Ledger ledger;
  ModuleTrace trace;
};

// Never destroyed, since operators are called until the process ends.
const Settings* settings = nullptr;
const Interpreter* python = nullptr;
Process* process = nullptr;
std::atomic<int> pauses = 0;  // For all threads, since an accelerator runs the backward pass on its own.

struct Thread {
  bool is_in_call = false;    // Whatever a kernel calls is part of it, and so are the judge's own calls.
  bool is_searching = false;  // For the inner call that makes an outer one wrong.
  bool has_found_wrong = false;
  bool has_found_unrepeatable = false;
  std::uint64_t next_node = 0;
};
thread_local Thread thread;

/// Sets a flag for as long as it lives.
class Scoped {
 public:
  Scoped(bool& flag, bool value) : flag_(flag), before_(std::exchange(flag, value)) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

/// Hides the judge's own calls from the program's profiler, from its warnings and from autograd.
struct Unobserved {
  Scoped is_inside{thread.is_in_call, true};
  at::DisableRecordFunctionGuard callbacks;
  at::AutoDispatchBelowADInplaceOrView autograd;
  NoWarnings handler;
  c10::WarningUtils::WarningHandlerGuard warnings{&handler};
};

class Interceptor final : public c10::OperatorKernel {
 public:
  explicit Interceptor(const c10::OperatorHandle& op)
      : is_composite_(op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
    // A factory has a kernel at this key already, which finds the device among its arguments.
    if (op.hasKernelForDispatchKey(kKey)) {
      replaced_.emplace(op.getComputedKernelForDispatchKey(kKey));
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const {
    const c10::DispatchKeySet below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
    const auto run = [&](c10::Stack& arguments) {
      replaced_ ? replaced_->callBoxed(op, keys, &arguments) : op.redispatchBoxed(below, &arguments);
    };
    // An operator that is made of others has no kernel to judge, unless this device has given it one.
    if (thread.is_in_call || pauses > 0 || !python->is_reachable() ||
        (is_composite_ && !op.hasKernelForDispatchKey(below.highestPriorityTypeId()))) {
      return run(*stack);
    }
    std::call_once(has_traits_, [&] { traits_ = traits_of(op); });
    const std::vector<at::Tensor> tensors = operands_among(torch::jit::last(*stack, op.schema().arguments().size()));
    if (!has_values(*stack, tensors)) {
      return run(*stack);
    }
    if (const std::uint64_t next = at::sequence_number::peek(); std::exchange(thread.next_node, next) != next) {
      python->note_node(next - 1);
    }
    const bool is_traced = settings->traced_step >= 0 && !thread.is_searching && !is_capturing(*stack, tensors);
    const auto place = is_traced ? python->traced_place() : std::nullopt;
    judge_and_run(op, run, *stack, tensors);
    if (place) {
      const Unobserved unobserved;
      process->trace.add(process->ledger, traits_.name, *place, tensors,
                         operands_among(torch::jit::last(*stack, op.schema().returns().size())));
    }
  }

 private:
  // Tracing with fake tensors, and the meta device, compute nothing.
  static bool has_values(const c10::Stack& stack, const std::vector<at::Tensor>& tensors) {
    return std::ranges::none_of(tensors,
                                [](const at::Tensor& each) {
                                  return each.is_meta() || each.key_set().has(c10::DispatchKey::Python) ||
                                         each.key_set().has_backend(c10::BackendComponent::MetaBit);
                                }) &&
           std::ranges::none_of(
               stack, [](const c10::IValue& value) { return value.isDevice() && value.toDevice().is_meta(); });
  }

  void judge_and_run(const c10::OperatorHandle& op, const Kernel& run, c10::Stack& stack,
                     const std::vector<at::Tensor>& tensors) const {
    Ledger& ledger = process->ledger;
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
    const auto leave_out = [&](const char* why) {
      ledger.update(traits_.name, [&](Tally& tally) { tally.why_unchecked = why; });
    };
    if (const char* why = why_not_judged(op, traits_, arguments, tensors)) {
      ledger.count(traits_.name, 0);
      leave_out(why);
      return run(stack);  // The operators that it calls may still be judged.
    }
    const std::uint64_t signature = signature_of(op, arguments);
    const std::int64_t number = ledger.count(traits_.name, signature);
    std::int64_t elements = 0;
    std::ranges::for_each(tensors, [&](const at::Tensor& each) { elements += each.numel(); });
    // A factory's size is not in its tensors.
    const bool is_in_sample =
        thread.is_searching || (number > 0 && is_sampled(number, tensors.empty() ? INT64_MAX : elements));
    std::optional<Call> call;
    if (is_in_sample || (number > 0 && settings->judges_every_call)) {
      const Unobserved unobserved;
      try {
        is_capturing(arguments, tensors) ? leave_out("it was captured in a graph")
                                         : void(call.emplace(op, traits_, arguments));
      } catch (const c10::Error&) {
        leave_out("its tensors could not be copied to the host");
      }
    }
    {
      const Scoped is_inside(thread.is_in_call, true);
      run(stack);
    }
    if (!call) {
      return;
    }
    const c10::ArrayRef<c10::IValue> results = torch::jit::last(stack, op.schema().returns().size());
    if (!fits_memory(operands_among(results), elements)) {
      return leave_out(kTooLarge);
    }
    const Unobserved unobserved;
    const Result result = judge_call({ledger, *python, settings->keeps_reproducers, run, search_with(run)}, *call,
                                     tensors, results, /*repeats=*/is_in_sample);
    thread.has_found_wrong |= result == Result::kWrong;
    thread.has_found_unrepeatable |= result == Result::kUnrepeatable;
    if (result == Result::kWrong) {
      ledger.close(signature);
    }
  }

  static bool is_capturing(c10::ArrayRef<c10::IValue> arguments, const std::vector<at::Tensor>& tensors) {
    std::vector<at::Device> devices;
    std::ranges::transform(tensors, std::back_inserter(devices), [](const at::Tensor& each) { return each.device(); });
    for (const c10::IValue& value : arguments) {
      if (value.isDevice()) {
        devices.push_back(value.toDevice());
      }
    }
    const auto device = std::ranges::find_if_not(devices, &at::Device::is_cpu);
    return device != devices.end() && python->is_capturing(*device);
  }

  static std::function<bool(c10::Stack&, bool)> search_with(const Kernel& run) {
    return [&run](c10::Stack& stack, bool is_warning) {
      const Scoped is_outside(thread.is_in_call, false);
      const Scoped is_searching(thread.is_searching, true);
      const Scoped wrong(thread.has_found_wrong, false);
      const Scoped unrepeatable(thread.has_found_unrepeatable, false);
      run(stack);
      return thread.has_found_wrong || (is_warning && thread.has_found_unrepeatable);
    };
  }

  bool is_composite_;
  std::optional<c10::SafeKernelFunction> replaced_;
  // Looked up at the first call, since few of the operators are ever called.
  mutable std::once_flag has_traits_;
  mutable Traits traits_;
};

// Other libraries' operators may communicate or keep state, so they are never repeated. Those of ATen that they call
// are.
std::unique_ptr<at::ObserverContext> list_foreign_operator(const at::RecordFunction& function) {
  const std::string_view name = function.name();
  const std::string_view space = name.substr(0, name.find("::"));
  constexpr std::array kOwn{"aten",
                            "prim",
                            "prims",
                            "profiler",
                            "autograd",
                            "torch",
                            "c10d",
                            "_c10d_functional",
                            "_c10d_functional_autograd",
                            "c10d_functional",
                            "_dtensor",
                            "inductor",
                            "fsdp"};
  if (space != name && std::ranges::count(kOwn, space) == 0 && !thread.is_in_call && function.operator_name() &&
      yields_values(c10::Dispatcher::singleton().findOp(*function.operator_name()).value())) {
    process->ledger.count(std::string(name), 0);
    process->ledger.update(std::string(name), [](Tally& tally) { tally.why_unchecked = "it is no operator of ATen"; });
  }
  return nullptr;
}

}  // namespace

void judge_calls(Settings given, Interpreter interpreter) {
  settings = new Settings(std::move(given));
  python = new Interpreter(std::move(interpreter));
  process = new Process(*settings);
  pthread_atfork(nullptr, nullptr, [] { process = new Process(*settings); });
  const Unobserved unobserved;  // PyTorch warns of each kernel that is replaced.
  auto* library = new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && yields_values(*op)) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Interceptor>(*op)));
    }
  }
  at::addGlobalCallback(at::RecordFunctionCallback(list_foreign_operator).scopes({at::RecordScope::FUNCTION}));
}

void pause_judging() { ++pauses; }

void resume_judging() { --pauses; }

void flush_tallies() { process->ledger.flush(); }

}  // namespace rankwise::operators
