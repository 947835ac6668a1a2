#pragma once

#include <functional>

#include "operators/judge/traits.hpp"

// A private copy of one call's arguments, which can be made again any number of times.
namespace rankwise::operators {

/// Runs the device's own kernel on a stack of arguments, and leaves its results there.
using Kernel = std::function<void(c10::Stack&)>;

/// A tensor among the arguments.
struct Operand {
  std::string name;  ///< "self", or "tensors_2" in a list.
  size_t argument = 0;
  /// On the host. Operands that shared a storage still do, with their strides and their alignment.
  at::Tensor values;
  at::Device device = at::kCPU;
  bool is_written = false;
  bool requires_grad = false;
  bool is_number = false;  ///< A Python number that PyTorch has wrapped in a tensor.
};

/// A tensor that a call returns or writes to.
struct Output {
  at::Tensor tensor;  ///< May be undefined.
  int position = -1;  ///< Among the operator's results. Negative for an argument that is only written to.
  int operand = -1;   ///< Negative for a new tensor.
  int item = -1;      ///< The place of a new tensor in a list of results, if it is in one.
};
using Outputs = std::vector<Output>;

/// What one more run of a call gave.
struct Repeat {
  Outputs outputs;  ///< On the host.
  /// An operand whose storage changed outside the elements that the call may write, with that storage afterwards.
  int damaged = -1;
  c10::Storage damage{};
};

class Call {
 public:
  /// Copies the tensors, all of which must be plain.
  Call(const c10::OperatorHandle& handle, const Traits& known, c10::ArrayRef<c10::IValue> given);

  /// The argument of that name, or None.
  [[nodiscard]] c10::IValue argument(std::string_view name) const;
  /// The arguments, with the operands replaced by `tensors`.
  [[nodiscard]] c10::Stack stack_with(const std::vector<at::Tensor>& tensors) const;
  /// The outputs that are to be judged, after a run on `tensors` has left `results`.
  [[nodiscard]] Outputs outputs_of(const std::vector<at::Tensor>& tensors, c10::ArrayRef<c10::IValue> results) const;
  /// Copies them to the host, once the device has finished.
  [[nodiscard]] Outputs on_host(Outputs outputs) const;

  /// Runs `kernel` on fresh copies of the operands.
  [[nodiscard]] Repeat repeat(const Kernel& kernel) const;
  /// Which bytes of an operand's storage the call may write: 1 for those, 0 for the others.
  [[nodiscard]] std::vector<std::byte> writable_bytes(const Operand& operand) const;

  /// The same call with every operand dense and in a storage of its own. It is contiguous, unless `keeps_order` is set.
  [[nodiscard]] Call compact(bool keeps_order) const;
  /// The same call with no more of each storage than its operands need.
  [[nodiscard]] Call trimmed() const;
  /// The accelerator among the arguments, or else the CPU.
  [[nodiscard]] at::Device device() const;

  c10::OperatorHandle op;
  const Traits* traits;
  c10::Stack arguments;  ///< Only the places of the tensors among them count.
  std::vector<Operand> operands;
  bool has_grad_mode;
};

/// Whether a call with this tensor can be copied: it is dense, with values that we can read in a storage of its own.
bool is_plain(const at::Tensor& tensor);

/// The defined tensors among `values`, in the order of Call::operands.
std::vector<at::Tensor> operands_among(c10::ArrayRef<c10::IValue> values);

}  // namespace rankwise::operators
