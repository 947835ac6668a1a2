#include "check/steps/step_log.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <cstring>

#include "base/error.hpp"
#include "base/integers.hpp"
#include "check/steps/record_file.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

// A reader that polls several times a second has a file's worth of steps in which to catch up.
constexpr size_t kFileBytes = size_t{4} << 20U;
constexpr int kLeastRecordsInFile = 16;
constexpr std::uintmax_t kBytesReadAtOnce = std::uintmax_t{1} << 20U;
constexpr const char* kExtension = ".steps";

// Creating the history claims the job's number.
WatchedRankId claim_id(const fs::path& folder, int rank, int world) {
  for (WatchedRankId id{world, 0, rank};; ++id.job) {
    const fs::path file = folder / (id.stem() + kHistoryExtension);
    if (base::Descriptor(::open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666))) {
      return id;
    }
    if (errno != EEXIST) {
      base::throw_errno("cannot create " + file.string());
    }
  }
}

}  // namespace

std::optional<WatchedRankId> WatchedRankId::of(const fs::path& file) {
  const std::string name = file.filename();
  const auto number_after = [&](const char* text) {
    const size_t at = name.find(text);
    return at == std::string::npos ? -1 : base::leading_integer(name.substr(at + std::strlen(text)));
  };
  const WatchedRankId id{number_after("-of-"), number_after("."), number_after("rank-")};
  return name.starts_with(id.stem() + ".") && id.rank >= 0 && id.rank < id.world ? std::optional(id) : std::nullopt;
}

std::string WatchedRankId::stem() const { return fmt::format("rank-{}-of-{}.{}", rank, world, job); }

StepLog::StepLog(fs::path folder, int rank, int world)
    : folder_(std::move(folder)),
      id_(claim_id(folder_, rank, world)),
      history_(folder_ / (id_.stem() + kHistoryExtension)) {}

fs::path StepLog::file_of(std::int64_t number) const {
  return folder_ / fmt::format("{}.{}{}", id_.stem(), number, kExtension);
}

void StepLog::append(const StepRecord& record) {
  if (!file_ || (bytes_ >= kFileBytes && records_ >= kLeastRecordsInFile)) {
    ::unlink(file_of(number_ - 1).c_str());
    file_ = base::Descriptor(::open(file_of(++number_).c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    bytes_ = records_ = 0;
    if (!file_) {
      base::throw_errno("cannot create " + file_of(number_).string());
    }
  }
  const std::string bytes = framed(encode(record));
  base::write_all(file_.get(), bytes, "cannot write " + file_of(number_).string());
  bytes_ += bytes.size();
  ++records_;
  if (!record.optimizer.empty()) {
    history_.append(record);
  }
}

bool StepLogReader::read(const std::vector<fs::path>& folders,
                         const std::function<void(const WatchedRankId&, StepRecord)>& visit) {
  std::map<WatchedRankId, std::map<std::int64_t, fs::path>> files;
  for (const fs::path& folder : folders) {
    std::error_code gone;
    for (const auto& entry : fs::directory_iterator(folder, gone)) {
      if (const auto id = entry.path().extension() == kExtension ? WatchedRankId::of(entry.path()) : std::nullopt) {
        files[*id][base::leading_integer(entry.path().filename().string().substr(id->stem().size() + 1))] =
            entry.path();
      }
    }
  }
  bool has_read = false;
  for (const auto& [id, numbered] : files) {
    Position& position = positions_[id];
    // A file is complete once a later one has been listed.
    for (auto file = numbered.lower_bound(position.number); file != numbered.end(); ++file) {
      const std::uintmax_t start = file->first == position.number ? position.offset : 0;
      position = {file->first,
                  read_records(file->second, start, kBytesReadAtOnce,
                               [&, rank = id](std::string_view bytes) { visit(rank, decode_step(bytes)); })};
      if (position.offset > start) {
        has_read = true;
        break;
      }
    }
  }
  return has_read;
}

}  // namespace rankwise::check
