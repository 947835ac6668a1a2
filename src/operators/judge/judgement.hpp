#pragma once

#include "operators/judge/call.hpp"
#include "operators/judge/interpreter.hpp"
#include "operators/judge/ledger.hpp"

// The judgement of one call that the program has made.
namespace rankwise::operators {

struct Judge {
  Ledger& ledger;
  const Interpreter& interpreter;
  bool keeps_reproducers = false;
  Kernel kernel;
  /// As `kernel`, with the operators that it calls judged too. Returns whether one of them was wrong, or else
  /// unrepeatable.
  std::function<bool(c10::Stack&, bool is_warning)> blames_inner_call;
};

enum class Result : std::uint8_t { kRight, kUnrepeatable, kWrong, kUnchecked };

/// `tensors` are the program's own operands, and `results` what the kernel has just returned. Changes neither. Counts
/// the call, and logs its operator's first fault.
Result judge_call(const Judge& judge, const Call& call, const std::vector<at::Tensor>& tensors,
                  c10::ArrayRef<c10::IValue> results, bool repeats);

}  // namespace rankwise::operators
