#include "failure/logs/input/log_reader.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "base/descriptor.hpp"
#include "failure/logs/input/junit_reader.hpp"
#include "failure/logs/input/line_splitter.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr size_t kHeadBytes = size_t{64} << 10U;
constexpr int kMostGzipLayers = 3;
constexpr size_t kMostNotes = 8;

/// A kind of file that is not a log.
struct FileKind {
  std::string_view name;      ///< Such as "a zip archive".
  std::string_view advice{};  ///< How to get at the logs that it may hold. Empty if it holds none.
};

struct Signature {
  size_t offset;
  std::string_view bytes;
  FileKind kind;
};

constexpr std::string_view kUnpack = "unpack it, and name the folder";

constexpr auto kSignatures = std::to_array<Signature>({
    // torch.save stores its members uncompressed and without dates, which sets its files apart from an archive of logs.
    {0, "PK\x03\x04\0\0\x08\x08\0\0\0\0\0\0"sv, {"a PyTorch checkpoint"}},
    {0, "PK\x03\x04", {"a zip archive", kUnpack}},
    {0, "PK\x05\x06", {"a zip archive", kUnpack}},
    {0, "7z\xbc\xaf\x27\x1c", {"a 7z archive", kUnpack}},
    {257, "ustar\0"sv, {"a tar archive", kUnpack}},
    {257, "ustar  \0"sv, {"a tar archive", kUnpack}},
    {0, "\x28\xb5\x2f\xfd", {"compressed with zstd", "pipe it through zstd -dc"}},
    {0, "\xfd\x37zXZ", {"compressed with xz", "pipe it through xz -dc"}},
    {4, "1AY&SY", {"compressed with bzip2", "pipe it through bzip2 -dc"}},
    {0, "\x04\x22\x4d\x18", {"compressed with lz4", "pipe it through lz4 -dc"}},
    {0, "\177ELF", {"an executable, a library or a core dump"}},
    {0, "\xcf\xfa\xed\xfe", {"an executable or a library"}},
    {0, "MZ\x90\0"sv, {"an executable or a library"}},
    {0, "\x89PNG", {"an image"}},
    {0, "\xff\xd8\xff", {"an image"}},
    {0, "%PDF-", {"a PDF document"}},
    {0, "\x93NUMPY", {"a NumPy array"}},
    {4, "\0\0\0\0{\""sv, {"a safetensors file"}},
    {0, "\x80\x04\x95", {"a pickle"}},
    {0, "\x80\x05\x95", {"a pickle"}},
    {0, "SQLite format 3\0"sv, {"an SQLite database"}},
});

/// Text with some garbage in it is not binary.
bool is_binary(std::string_view head) {
  constexpr size_t kShortestTextLine = 24;
  size_t total = 0;
  size_t controls = 0;
  size_t in_lines = 0;
  size_t run = 0;
  for (const char c : head) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte == 0) {  // Zeros may be a hole in a text file, so they do not count.
      run = 0;
      continue;
    }
    ++total;
    if (byte == '\n' || byte == '\r') {
      in_lines += run >= kShortestTextLine ? run : 0;
      run = 0;
    } else if (byte < ' ' && byte != '\x1b' && (byte < '\a' || byte > '\r')) {
      ++controls;
      run = 0;
    } else {
      run = byte < 0x80 ? run + 1 : 0;
    }
  }
  // About 9% of random bytes are control characters that text lacks.
  return controls * 25 > total && in_lines * 50 < total;
}

std::string name_of(const fs::path& path) { return path == "-" ? "standard input" : path.string(); }

std::string_view head_of(ByteStream& stream) { return stream.peek(kHeadBytes).substr(0, kHeadBytes); }

/// Why a file was not read.
struct SkipReason {
  std::string message;
  bool is_empty = false;
  bool may_hold_logs = true;
};

SkipReason reason_for(const FileKind& kind, const std::string& name) {
  const std::string rest = kind.advice.empty() ? ", not a log" : fmt::format("; {}", kind.advice);
  return {.message = fmt::format("{} is {}{}", name, kind.name, rest), .may_hold_logs = !kind.advice.empty()};
}

// A log that was truncated while its writer kept its offset begins with zeros.
void skip_hole(ByteStream& stream) {
  constexpr size_t kStep = 1024;  // A whole number of code units in any encoding.
  for (std::string_view head = stream.peek(kStep); head.size() >= kStep; head = stream.peek(kStep)) {
    const size_t zeros = std::min(head.find_first_not_of('\0'), head.size());
    if (zeros < kStep) {
      return;
    }
    stream.skip(zeros / kStep * kStep);
  }
}

class LogReader {
 public:
  explicit LogReader(LogSink& sink) : sink_(sink) {}

  void read_named(const fs::path& path) {
    std::error_code absent;
    if (path == "-") {
      accept(read_stream(stream_of_descriptor(STDIN_FILENO, name_of(path)), path));
    } else if (fs::is_directory(path, absent)) {
      read_folder(path);
      nothing_found_ = path.string() + " holds no logs";
    } else {
      accept(read_file(path));
    }
  }

  void read_bytes(std::string_view bytes, const fs::path& name) { accept(read_stream(stream_of_bytes(bytes), name)); }

  InputNotes finish(size_t named) {
    if (!has_text_) {
      throw base::Error((named > 1 ? "every log is empty or was skipped" : nothing_found_) +
                        (notes_.empty() ? "" : ". " + notes_.front()));
    }
    if (more_notes_ > 0) {
      notes_.push_back(fmt::format("{} more files were skipped or are damaged.", more_notes_));
    }
    return std::move(notes_);
  }

 private:
  // An empty file is no error, because a shell pattern also names the files of ranks that printed nothing.
  void accept(const std::optional<SkipReason>& reason) {
    if (reason && !reason->is_empty) {
      throw base::Error(reason->message);
    }
    if (reason) {
      nothing_found_ = reason->message;
    }
  }

  void note(std::string text) {
    if (notes_.size() < kMostNotes) {
      notes_.push_back(std::move(text));
    } else {
      ++more_notes_;
    }
  }

  void skipped(const std::string& why) { note("Skipped: " + why + "."); }

  void read_folder(const fs::path& folder) {
    std::vector<fs::path> entries;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
      entries.push_back(entry->path());
    }
    if (error) {
      skipped(fmt::format("cannot read {}: {}", folder.string(), error.message()));
    }
    std::ranges::sort(entries);
    std::ranges::for_each(entries, [&](const fs::path& path) { read_entry(path); });
  }

  void read_entry(const fs::path& path) {
    std::error_code unknown;
    const fs::file_status status = fs::status(path, unknown);
    if (fs::is_directory(status)) {
      if (fs::is_symlink(path, unknown)) {
        skipped(path.string() + " is a link to a folder; name it to have it read");
      } else if (path.filename() != ".git" && path.filename() != "__pycache__") {
        read_folder(path);
      }
    } else if (unknown || (fs::is_regular_file(status) && ::access(path.c_str(), R_OK) != 0)) {
      const std::error_code error = unknown ? unknown : std::error_code(errno, std::generic_category());
      skipped(fmt::format("cannot read {}: {}", path.string(), error.message()));
    } else if (fs::is_regular_file(status)) {
      if (const std::optional<SkipReason> reason = read_file(path); reason && reason->may_hold_logs) {
        skipped(reason->message);
      }
    }
  }

  std::optional<SkipReason> read_file(const fs::path& path) {
    const base::Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY));
    struct stat info{};
    if (!file || ::fstat(file.get(), &info) != 0) {
      base::throw_errno("cannot read " + path.string());
    }
    // /dev/zero would never end.
    if ((S_ISCHR(info.st_mode) && ::isatty(file.get()) == 0) || S_ISBLK(info.st_mode)) {
      return reason_for({"a device"}, path.string());
    }
    // A link such as latest.log must not make one failure look like two.
    const bool is_new = seen_.emplace(info.st_dev, info.st_ino).second;
    return is_new ? read_stream(stream_of_descriptor(file.get(), path.string()), path) : std::nullopt;
  }

  std::optional<SkipReason> read_stream(std::unique_ptr<ByteStream> stream, const fs::path& path) {
    const std::string name = name_of(path);
    for (int layer = 0; layer < kMostGzipLayers && head_of(*stream).starts_with(kGzipMagic); ++layer) {
      stream = gunzipped(std::move(stream));
    }
    for (const auto& [offset, bytes, kind] : kSignatures) {
      if (const std::string_view head = head_of(*stream);
          head.substr(std::min(offset, head.size())).starts_with(bytes)) {
        return reason_for(kind, name);
      }
    }
    skip_hole(*stream);
    stream = as_utf8(std::move(stream));
    const std::string_view head = head_of(*stream);
    if (head.size() < kHeadBytes && head.find_first_not_of(" \t\r\n\0"sv) == std::string_view::npos) {
      const std::string damage = stream->damage();
      return damage.empty() ? SkipReason{.message = name + " is empty", .is_empty = true, .may_hold_logs = false}
                            : SkipReason{.message = fmt::format("{} has no text: {}", name, damage)};
    }
    if (is_binary(head)) {
      return SkipReason{.message = name + " is binary data, not a log"};
    }
    has_text_ = true;
    const std::string fault = is_junit(head) ? read_junit(*stream, path, sink_) : read_lines(*stream, path);
    if (const std::string damage = stream->damage(); !damage.empty() || !fault.empty()) {
      note(fmt::format("{} was read only in part: {}.", name, damage.empty() ? fault : damage));
    }
    return std::nullopt;
  }

  std::string read_lines(ByteStream& text, const fs::path& path) {
    LineSplitter lines(sink_, ends_lines_with_returns(head_of(text)));
    sink_.begin({.file = path});
    for (std::string_view piece = text.next(); !piece.empty(); piece = text.next()) {
      lines.feed(piece);
    }
    const bool unfinished = lines.finish();
    sink_.end(unfinished || !text.damage().empty());
    return text.damage();
  }

  LogSink& sink_;
  InputNotes notes_;
  size_t more_notes_ = 0;
  bool has_text_ = false;
  std::string nothing_found_;
  std::set<std::pair<dev_t, ino_t>> seen_;
};

}  // namespace

InputNotes read_logs(std::span<const fs::path> paths, LogSink& sink) {
  LogReader reader(sink);
  for (const fs::path& path : paths) {
    reader.read_named(path);
  }
  return reader.finish(paths.size());
}

InputNotes read_log_bytes(std::string_view bytes, const fs::path& name, LogSink& sink) {
  LogReader reader(sink);
  reader.read_bytes(bytes, name);
  return reader.finish(1);
}

}  // namespace rankwise::failure
