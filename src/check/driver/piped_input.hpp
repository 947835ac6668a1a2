#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/descriptor.hpp"

namespace rankwise::check {

/// Names the folder in which each rank finds a named pipe, under its number, to take as its standard input.
inline constexpr const char* kInputVariable = "RANKWISE_INPUT";

/// Gives all of this process's standard input to each process that a run starts. It reads only as far ahead as a pipe
/// holds, so input that never ends, or never comes, delays nothing. Until a rank reads some, it only looks at the
/// input, which a shell's loop around the command may need.
class PipedInput {
 public:
  /// False for a terminal or a device, such as /dev/null.
  static bool exists();

  /// Makes the pipes for a run of `ranks` in `folder`.
  void begin_run(const std::filesystem::path& folder, int ranks);
  /// Passes on what has come. Call it often. Throws Error for input beyond the limit.
  void pass_on();

 private:
  struct Reader {
    std::filesystem::path pipe;
    base::Descriptor descriptor{};
    size_t sent = 0;
    bool is_done = false;
  };

  bool read_more(const Reader& reader);
  bool feed(Reader& reader);

  std::string bytes_;
  bool has_ended_ = false;
  bool is_wanted_ = false;  ///< A rank has read some. Until then `bytes_` are still in the input too.
  std::vector<Reader> readers_;
};

}  // namespace rankwise::check
