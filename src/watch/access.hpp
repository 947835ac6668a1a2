#pragma once

#include <ATen/record_function.h>

#include <cstddef>
#include <cstdint>

namespace rankwise {

/// What an operator does with the values of one of its tensors.
struct Access {
  enum class Kind : std::uint8_t { kNone, kRead, kWrite };

  Kind kind = Kind::kNone;
  bool is_partial = false;  ///< It may leave out elements, as indexing does.
};

/// kNone also for an operator that does its work through others, which are seen in turn.
Access access_of(const at::RecordFunction& function, size_t argument);

}  // namespace rankwise
