#include "operators/judge/judgement.hpp"

#include <fmt/format.h>

#include <thread>

#include "base/clock.hpp"
#include "operators/judge/elements.hpp"
#include "operators/judge/explanation.hpp"
#include "operators/judge/reproducer.hpp"
#include "operators/judge/shrink.hpp"
#include "operators/judge/undefined_results.hpp"
#include "report/describe.hpp"
#include "report/escape.hpp"

namespace rankwise::operators {
namespace {

using Kind = Evidence::Kind;

// The name and the unit roundoff of a lower precision that the program has allowed the call.
std::pair<std::string, double> allowance_of(const Call& call, const Interpreter& interpreter) {
  const auto is_float32 = [](const Operand& operand) {
    return c10::toRealValueType(operand.values.scalar_type()) == at::kFloat;
  };
  if (!(call.traits->is_product || call.traits->is_convolution) || std::ranges::none_of(call.operands, is_float32)) {
    return {};
  }
  const std::string precision =
      interpreter.allowed_precision(call.device(), call.traits->is_convolution ? "conv" : "matmul");
  // Autocast has no rule for this operator, but may have one for those that it calls.
  const bool is_cast = !c10::impl::tls_local_dispatch_key_set().excluded_.has_all(c10::autocast_dispatch_keyset);
  if (precision == "bf16" || is_cast) {
    return {"bfloat16", 0x1p-8};
  }
  return precision == "tf32" ? std::pair("TF32", 0x1p-11) : std::pair("", 0.0);
}

bool arrives_late(const Call& call, const Outputs& own, const Outputs& first_read) {
  for (const double deadline = base::unix_seconds() + tuning::kLateSeconds; base::unix_seconds() < deadline;) {
    std::this_thread::sleep_for(std::chrono::duration<double>(tuning::kLateSeconds / 5));
    const Outputs now = call.on_host(own);
    for (size_t i = 0; i < now.size(); ++i) {
      if (now[i].tensor.defined() && !have_equal_bits(now[i].tensor, first_read[i].tensor)) {
        return true;
      }
    }
  }
  return false;
}

// Another thread, or a collective, may have written to what the kernel read.
bool had_other_writer(const Call& call, const std::vector<at::Tensor>& tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Operand& operand = call.operands[i];
    const auto is_written_alias = [&](const Operand& other) {
      return other.is_written && other.values.is_alias_of(operand.values);
    };
    const bool is_shared = !tensors[i].storage().resizable();  // As shared memory, and that of NumPy.
    if (std::ranges::any_of(call.operands, is_written_alias)
            ? is_shared
            : !have_equal_bits(operand.values, copy_to_host(tensors[i]))) {
      return true;
    }
  }
  return false;
}

std::string keep_reproducer(const Judge& judge, Call call, Evidence evidence, const Device& device, const Outputs& like,
                            const Conditions& conditions, report::Finding& finding) {
  constexpr int kRunsOfRareFault = 1000;
  constexpr int kRunsAgainstItself = 20;
  const bool is_reliable = conditions.faulty_repeats == tuning::kConfirmations;
  if (is_reliable && !conditions.arrives_late) {
    shrink(call, evidence, device, like);
  }
  const int runs = !is_reliable ? kRunsOfRareFault : (evidence.kind == Kind::kUnrepeatable ? kRunsAgainstItself : 1);
  const std::string place = report::describe_place(finding);
  const std::filesystem::path folder = judge.ledger.new_folder();
  try {
    write_reproducer(folder, call, evidence, runs, finding.summary + (place.empty() ? "" : " (" + place + ")"));
    return folder;
  } catch (const std::exception& error) {
    finding.details.push_back({"reproducer", fmt::format("not written: {}", error.what())});
    return "";
  }
}

class Judgement {
 public:
  Judgement(const Judge& judge, const Call& call, const std::vector<at::Tensor>& tensors)
      : judge_(judge), call_(call), tensors_(tensors) {}

  Result run(c10::ArrayRef<c10::IValue> results, bool repeats) {
    std::tie(allowance_, device_.allowed_unit) = allowance_of(call_, judge_.interpreter);
    try {
      own_ = call_.outputs_of(tensors_, results);
      actual_ = call_.on_host(own_);
      if (!has_reference(call_, actual_)) {
        return unchecked("on the CPU, its kernel for these dtypes is the only reference");
      }
      find_evidence(repeats);
    } catch (const c10::OutOfMemoryError&) {
      return unchecked(kNoMemory);
    } catch (const c10::AcceleratorError& error) {
      return note_device_error(error.what_without_backtrace());
    } catch (const std::exception& error) {
      if (std::string_view(error.what()).find("can't allocate memory") != std::string_view::npos) {
        return unchecked(kNoMemory);
      }
      if (actual_.size() < own_.size()) {
        return unchecked("its result is not a dense tensor");
      }
      blames_inner_call(/*is_warning=*/false);
      return unchecked("the CPU has no float64 kernel for it");
    }
    return evidence_ ? conclude() : count(Result::kRight);
  }

 private:
  static constexpr const char* kNoMemory = "there is no memory for a copy of its tensors";

  // Makes the call again with the operators inside it judged, which log their own faults.
  bool blames_inner_call(bool is_warning) {
    bool is_inner = false;
    try {
      (void)call_.repeat([&](c10::Stack& stack) { is_inner = judge_.blames_inner_call(stack, is_warning); });
    } catch (const std::exception&) {
      return false;
    }
    return is_inner;
  }

  // It may be the program's fault, as an index out of range is. The program's next call gets the same error.
  Result note_device_error(std::string_view error) {
    Fault fault{.is_warning = true, .time = base::unix_seconds()};
    fault.finding = judge_.interpreter.locate();
    fault.finding.cause = report::Cause::kOperator;
    fault.finding.operator_name = call_.traits->name;
    fault.finding.summary =
        fmt::format("the device failed in {}: {}", call_.traits->name, error.substr(0, error.find('\n')));
    if (judge_.ledger.is_first(call_.traits->name, /*is_warning=*/true)) {
      judge_.ledger.add(fault);
    }
    return unchecked("the device failed in it");
  }

  Result unchecked(const std::string& why) {
    judge_.ledger.update(call_.traits->name, [&](Tally& tally) { tally.why_unchecked = why; });
    return Result::kUnchecked;
  }

  Result count(Result result) {
    judge_.ledger.update(call_.traits->name, [&](Tally& tally) {
      tally.row += {.judged = 1,
                    .wrong = result == Result::kWrong ? 1 : 0,
                    .unrepeatable = result == Result::kUnrepeatable ? 1 : 0,
                    .worst = ratio_};
      tally.allowance = allowance_.empty() ? tally.allowance : allowance_;
    });
    return result;
  }

  void find_evidence(bool repeats) {
    Assessor assessor(call_, actual_, device_.allowed_unit);
    Assessment assessment = assessor.assess(actual_);
    ratio_ = assessment.ratio;
    if (assessment.wrong) {
      evidence_ = {Kind::kWrong, ratio_, *std::move(assessment.wrong)};
      may_be_overwritten_ = !call_.device().is_cpu() && std::ranges::any_of(call_.operands, &Operand::is_written);
    } else if (repeats) {
      evidence_ = examine(call_, assessor, call_.repeat(device_.kernel), &actual_);
      ratio_ = std::max(ratio_, evidence_ ? evidence_->ratio : 0);
    }
  }

  Result conclude() {
    if (const char* why = evidence_->kind == Kind::kWrong ? why_undefined(call_, actual_) : nullptr) {
      return unchecked(why);
    }
    const bool is_doubtful =
        may_be_overwritten_ && !reproduce(call_, device_, actual_, evidence_->kind, tuning::kConfirmations);
    const bool is_warning = evidence_->kind == Kind::kUnrepeatable || is_doubtful;
    const Result result = is_warning ? Result::kUnrepeatable : Result::kWrong;
    Fault fault{.is_warning = is_warning, .time = base::unix_seconds()};
    if (had_other_writer(call_, tensors_) &&
        !reproduce(call_, device_, actual_, evidence_->kind, tuning::kConfirmations)) {
      return unchecked("something else wrote to its tensors during the call");
    }
    if (blames_inner_call(is_warning)) {
      unchecked("it calls an operator that is reported");
      return result;
    }
    count(result);
    if (!judge_.ledger.is_first(call_.traits->name, is_warning)) {
      return result;
    }
    fault.finding = judge_.interpreter.locate();
    try {
      Conditions conditions = find_conditions(call_, *evidence_, device_, actual_);
      conditions.arrives_late = evidence_->kind == Kind::kWrong && arrives_late(call_, own_, actual_);
      describe_fault(call_, *evidence_, conditions, fault.finding);
      if (judge_.keeps_reproducers) {
        fault.reproducer = keep_reproducer(judge_, call_, *evidence_, device_, actual_, conditions, fault.finding);
      }
    } catch (const c10::Error& error) {
      describe_briefly(call_.traits->name, is_warning, error.what_without_backtrace(), fault.finding);
    }
    if (is_doubtful) {
      fault.finding.details.push_back(
          {"or", "a collective or another stream was writing to the same tensor: wait for it first"});
    }
    judge_.ledger.add(fault);
    std::fputs(fmt::format("rankwise: {}\n", report::one_line(fault.finding.summary)).c_str(), stderr);
    return result;
  }

  const Judge& judge_;
  const Call& call_;
  const std::vector<at::Tensor>& tensors_;
  Device device_{.kernel = judge_.kernel};
  Outputs own_;     // The program's tensors.
  Outputs actual_;  // Their values when the call returned.
  std::string allowance_;
  double ratio_ = 0;
  bool may_be_overwritten_ = false;  // The wrong result lies in a tensor that other streams can reach.
  std::optional<Evidence> evidence_;
};

}  // namespace

Result judge_call(const Judge& judge, const Call& call, const std::vector<at::Tensor>& tensors,
                  c10::ArrayRef<c10::IValue> results, bool repeats) {
  return Judgement(judge, call, tensors).run(results, repeats);
}

}  // namespace rankwise::operators
