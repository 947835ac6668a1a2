#include "operators/judge/ledger.hpp"

#include "base/clock.hpp"

namespace rankwise::operators {
namespace {

// A process that is killed loses the counts of this long.
constexpr double kWriteSeconds = 1;
// A program with ever new shapes must not fill the memory. Forgetting signatures only makes more calls judged.
constexpr size_t kMostSignatures = size_t{1} << 20;

}  // namespace

LogWriter& Ledger::log() { return log_ ? *log_ : log_.emplace(folder_); }

Tally& Ledger::changed_tally(const std::string& name) {
  Tally& tally = tallies_[name];
  tally.row.name = name;
  unwritten_.insert(&tally);
  return tally;
}

void Ledger::write_tallies() {
  for (const Tally* tally : std::exchange(unwritten_, {})) {
    log().add(*tally);
  }
  written_at_ = base::unix_seconds();
}

std::int64_t Ledger::count(const std::string& name, std::uint64_t signature) {
  const std::lock_guard lock(mutex_);
  ++changed_tally(name).row.calls;
  if (calls_.size() >= kMostSignatures) {
    calls_.clear();
  }
  std::int64_t& calls = calls_[signature];
  return calls < 0 ? 0 : ++calls;
}

void Ledger::close(std::uint64_t signature) {
  const std::lock_guard lock(mutex_);
  calls_[signature] = -1;
}

void Ledger::update(const std::string& name, const std::function<void(Tally&)>& change) {
  const std::lock_guard lock(mutex_);
  Tally& tally = changed_tally(name);
  const auto news = [&] {
    return std::tuple(tally.row.judged > 0, tally.row.wrong, tally.row.unrepeatable > 0, tally.why_unchecked.empty());
  };
  const auto before = news();
  change(tally);
  if (news() != before || base::unix_seconds() > written_at_ + kWriteSeconds) {
    write_tallies();
  }
}

bool Ledger::is_first(const std::string& name, bool is_warning) {
  const std::lock_guard lock(mutex_);
  return reported_.emplace(name, is_warning).second;
}

std::filesystem::path Ledger::new_folder() {
  const std::lock_guard lock(mutex_);
  return log().own_path("-" + std::to_string(++folders_));
}

void Ledger::add(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  log().add(fault);
}

void Ledger::add(const TracedResult& result) {
  const std::lock_guard lock(mutex_);
  log().add(result);
}

void Ledger::flush() {
  const std::lock_guard lock(mutex_);
  write_tallies();
}

}  // namespace rankwise::operators
