#pragma once

#include <map>
#include <string>
#include <variant>

#include "tensor/io/stored_tensor.hpp"

// The contents of a tensor file or checkpoint, in a form that is the same for every format.
namespace rankwise::tensor {

/// A value that is not a tensor, such as a string or None, as Python's repr prints it.
struct Text {
  std::string value;
};

/// An entry whose values cannot be read, such as one rank's shard of a DTensor.
struct Opaque {
  std::string reason;
};

using Entry = std::variant<StoredTensor, Text, Opaque>;

/// By name. A file that holds one bare tensor gives it the empty name.
using Entries = std::map<std::string, Entry>;

}  // namespace rankwise::tensor
