#pragma once

#include <map>
#include <string>
#include <variant>

#include "tensor/io/stored.hpp"

namespace rankwise::tensor {

/// A string, None or the like, as Python prints it.
struct Text {
  std::string value;
};

/// Something whose values cannot be read, such as one rank's shard.
struct Opaque {
  std::string reason;
};

using Entry = std::variant<StoredTensor, Text, Opaque>;

/// What a tensor file or checkpoint holds, by name. The name of a bare tensor is empty.
using Entries = std::map<std::string, Entry>;

}  // namespace rankwise::tensor
