#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tensor/io/input_file.hpp"

namespace rankwise::tensor {

/// The directory of a zip file. Not thread-safe. Its Errors do not name the file; the caller adds that.
class ZipArchive {
 public:
  struct Member {
    std::uint64_t index = 0;
    std::string name;
    std::int64_t size = 0;  ///< When unpacked.
    bool deflated = false;
  };

  /// Throws Error if the directory is missing, or claims more than the file could hold.
  explicit ZipArchive(const SharedFile& file);

  [[nodiscard]] const std::vector<Member>& members() const { return members_; }

  /// The first `limit` bytes of a member, or all if it is shorter.
  [[nodiscard]] std::string read_prefix(const Member& member, std::int64_t limit) const;

  /// The file that holds the member, which may outlive this object, and the member's offset in it. A deflated member is
  /// unpacked into a temporary file at each `open`, and two members of one archive must not be opened concurrently.
  [[nodiscard]] std::pair<SharedFile, std::int64_t> locate(const Member& member) const;

 private:
  struct Reader;
  std::shared_ptr<Reader> reader_;
  std::vector<Member> members_;
};

}  // namespace rankwise::tensor
