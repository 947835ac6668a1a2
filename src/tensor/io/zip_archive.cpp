#include "tensor/io/zip_archive.hpp"

#include <fmt/format.h>
#include <zip.h>

#include <algorithm>

#include "tensor/io/untrusted_input.hpp"

namespace rankwise::tensor {
namespace {

constexpr std::uint64_t kMaxCompressionRatio = 1032;  // Deflate spends at least two bits on 258 bytes.
constexpr std::int64_t kBlock = std::int64_t{128} << 10;

using OpenMember = std::unique_ptr<zip_file_t, int (*)(zip_file_t*)>;

}  // namespace

/// libzip has no call that says where a member's data begins, so it reads through this custom source, which tracks the
/// file position.
struct ZipArchive::Reader {
  explicit Reader(SharedFile from) : file(std::move(from)), fd(file->open()) {
    zip_error_init(&error);
    zip_source_t* source = zip_source_function_create(source_callback, this, &error);
    archive = source == nullptr ? nullptr : zip_open_from_source(source, ZIP_RDONLY, &error);
    if (archive == nullptr) {
      zip_source_free(source);
      const std::string reason = zip_error_strerror(&error);
      zip_error_fini(&error);
      throw base::Error(fmt::format("its zip directory cannot be read, so it is truncated or damaged ({})", reason));
    }
  }
  ~Reader() {
    zip_discard(archive);
    zip_error_fini(&error);
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  static zip_int64_t source_callback(void* state, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    Reader& self = *static_cast<Reader*>(state);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_READ: {
        const ssize_t count = ::pread(self.fd.get(), data, length, self.position);
        if (count < 0) {
          zip_error_set(&self.error, ZIP_ER_READ, errno);
        }
        self.position += std::max<ssize_t>(count, 0);
        return count;
      }
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t to =
            zip_source_seek_compute_offset(self.position, self.file->size, data, length, &self.error);
        self.position = std::max<zip_int64_t>(to, 0);
        return to < 0 ? -1 : 0;
      }
      case ZIP_SOURCE_TELL:
        return self.position;
      case ZIP_SOURCE_STAT: {
        auto* status = static_cast<zip_stat_t*>(data);
        status->size = self.file->size;
        status->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      }
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&self.error, data, length);
      default:
        return 0;
    }
  }

  [[nodiscard]] OpenMember open(const Member& member) const {
    OpenMember opened(zip_fopen_index(archive, member.index, 0), zip_fclose);
    if (!opened) {
      throw base::Error(zip_strerror(archive));
    }
    return opened;
  }

  static void read(const OpenMember& member, std::string& bytes) {
    const zip_int64_t count = zip_fread(member.get(), bytes.data(), bytes.size());
    if (std::cmp_not_equal(count, bytes.size())) {
      throw base::Error(count < 0 ? zip_file_strerror(member.get()) : "it is shorter than the zip directory says");
    }
  }

  [[nodiscard]] base::Descriptor unpack(const Member& member) const {
    base::Descriptor out = temporary_file(member.size);
    const OpenMember opened = open(member);
    std::string block;
    for (std::int64_t done = 0; done < member.size; done += kBlock) {
      block.resize(std::min(kBlock, member.size - done));
      read(opened, block);
      base::write_all(out.get(), block, "cannot write a temporary file");
    }
    // libzip verifies the checksum only on a read past the end.
    char beyond = 0;
    if (const zip_int64_t count = zip_fread(opened.get(), &beyond, 1); count != 0) {
      throw base::Error(count < 0 ? zip_file_strerror(opened.get()) : "it is longer than the zip directory says");
    }
    return out;
  }

  SharedFile file;
  base::Descriptor fd;
  std::int64_t position = 0;
  zip_error_t error{};
  zip_t* archive = nullptr;
};

ZipArchive::ZipArchive(const SharedFile& file) : reader_(std::make_shared<Reader>(file)) {
  // The packed sizes must add up to at most the file's size, which rejects a zip bomb whose members share their bytes.
  auto remaining = static_cast<std::uint64_t>(file->size);
  const auto count = static_cast<std::uint64_t>(zip_get_num_entries(reader_->archive, 0));
  for (std::uint64_t i = 0; i < count; ++i) {
    zip_stat_t status;
    if (zip_stat_index(reader_->archive, i, 0, &status) != 0) {
      throw base::Error(zip_strerror(reader_->archive));
    }
    const bool deflated = status.comp_method == ZIP_CM_DEFLATE;
    const std::string name = in_quotes(status.name);
    reject_if(status.encryption_method != ZIP_EM_NONE || (!deflated && status.comp_method != ZIP_CM_STORE),
              "member {} is encrypted, or neither stored nor deflated", name);
    const bool fits =
        deflated ? status.size / kMaxCompressionRatio <= status.comp_size : status.size == status.comp_size;
    reject_if(status.comp_size > remaining || !fits,
              "member {} claims {} bytes packed into {}, which this file cannot hold", name, status.size,
              status.comp_size);
    remaining -= status.comp_size;
    members_.push_back({i, status.name, static_cast<std::int64_t>(status.size), deflated});
  }
}

std::string ZipArchive::read_prefix(const Member& member, std::int64_t limit) const {
  std::string bytes(std::min(member.size, limit), '\0');
  Reader::read(reader_->open(member), bytes);
  return bytes;
}

std::pair<SharedFile, std::int64_t> ZipArchive::locate(const Member& member) const {
  if (!member.deflated) {
    std::string first(1, '\0');
    Reader::read(reader_->open(member), first);
    return {reader_->file, reader_->position - 1};
  }
  const std::string name = fmt::format("member {} of {}", in_quotes(member.name), reader_->file->name);
  const auto unpack = [reader = reader_, member, name] {
    try {
      return reader->unpack(member);
    } catch (const base::Error& error) {
      throw base::Error(fmt::format("cannot unpack {}: {}", name, error.what()));
    }
  };
  return {std::make_shared<InputFile>(InputFile{name, member.size, unpack}), 0};
}

}  // namespace rankwise::tensor
