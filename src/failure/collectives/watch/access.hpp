#pragma once

#include <ATen/record_function.h>

#include <cstddef>
#include <cstdint>

namespace rankwise::failure {

/// What an operator does with the values of one of its tensors.
struct Access {
  enum class Kind : std::uint8_t { kNone, kRead, kWrite };

  Kind kind = Kind::kNone;
  bool is_partial = false;  ///< It may leave out elements, as indexing does.
};

/// Any other operator may be the very one that waits, and what it does through ATen is seen in turn.
bool is_aten(const at::RecordFunction& function);

/// Of an ATen operator. kNone also for one that does its work through others.
Access access_of(const at::RecordFunction& function, size_t argument);

}  // namespace rankwise::failure
