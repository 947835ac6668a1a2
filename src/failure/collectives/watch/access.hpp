#pragma once

#include <ATen/record_function.h>

#include <cstddef>
#include <cstdint>

// Tells from an ATen operator's schema whether it reads or writes an argument.
namespace rankwise::failure {

/// What an operator does with the values of one of its tensors.
struct Access {
  enum class Kind : std::uint8_t { kNone, kRead, kWrite };

  Kind kind = Kind::kNone;
  bool is_partial = false;  ///< The operator may leave out elements, as indexing does.
};

/// Only ATen operators are checked. Any other may be the one that waits, and its own ATen calls are checked in turn.
bool is_aten(const at::RecordFunction& function);

/// `function` must be an ATen operator. A composite one gives kNone, since the operators that it calls are checked.
Access access_of(const at::RecordFunction& function, size_t argument);

}  // namespace rankwise::failure
