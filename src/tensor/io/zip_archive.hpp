#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tensor/io/container.hpp"

namespace rankwise::tensor {

/// The directory of a zip file. Not thread-safe. Its Errors give the cause and leave the file's name to the caller.
class ZipArchive {
 public:
  struct Member {
    std::uint64_t index = 0;
    std::string name;
    std::int64_t size = 0;  ///< Unpacked.
    bool deflated = false;
  };

  /// Throws Error if the directory is missing, or claims more than the file could hold.
  explicit ZipArchive(const SharedContainer& file);

  [[nodiscard]] const std::vector<Member>& members() const { return members_; }

  /// Up to `most` of a member's first bytes.
  [[nodiscard]] std::string start_of(const Member& member, std::int64_t most) const;

  /// A container, which may outlive this object, and the member's offset in it. A deflated member is unpacked into a
  /// temporary file whenever its container is opened, and only one of an archive's may be opened at a time.
  [[nodiscard]] std::pair<SharedContainer, std::int64_t> locate(const Member& member) const;

 private:
  struct Reader;
  std::shared_ptr<Reader> reader_;
  std::vector<Member> members_;
};

}  // namespace rankwise::tensor
