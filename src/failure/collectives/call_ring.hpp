#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace rankwise::failure {

/// A mapped file of records, of which new ones replace the oldest, and a few slots that are written once. One process
/// writes it, and any may read it meanwhile.
class CallRing {
 public:
  static constexpr size_t kSlots = 3;
  static constexpr size_t kSlotBytes = 8192;

  /// Creates `file` atomically, with `first` in slot 0 and room for `bytes` of records.
  CallRing(const std::filesystem::path& file, size_t bytes, std::string_view first);
  /// Opens `file` to read, or throws an Error that names it.
  explicit CallRing(const std::filesystem::path& file);
  ~CallRing();
  CallRing(const CallRing&) = delete;
  CallRing& operator=(const CallRing&) = delete;

  /// A record too large for the ring leaves a gap.
  void append(std::string_view record);

  /// Does nothing if the slot is taken, or too small.
  void pin(size_t slot, std::string_view record);
  [[nodiscard]] std::string pinned(size_t slot) const;

  /// Passes on the records from `position`, and moves it past them. Returns false if some were already replaced.
  bool read(std::uint64_t& position, const std::function<void(std::string_view)>& take) const;

 private:
  struct Header;

  void map(int fd, size_t size, int protection);
  void copy_in(std::uint64_t position, const void* from, size_t count);
  void copy_out(std::uint64_t position, void* to, size_t count) const;

  std::string name_;
  Header* header_ = nullptr;
  char* records_ = nullptr;
  size_t capacity_ = 0;
};

}  // namespace rankwise::failure
