#include "failure/blame/rank_details.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace rankwise::failure {
namespace {

using report::Cause;

constexpr size_t kShownFrames = 6;

bool is_own_frame(const std::string& frame) {
  return !mentions(frame, {"-packages/", "/lib/python"}) && !frame.starts_with('<');
}

std::string without_library_folder(const std::string& frame) {
  const size_t package = frame.rfind("-packages/");
  const size_t folder = package != std::string::npos ? package : frame.rfind("/lib/python");
  return folder == std::string::npos ? frame : frame.substr(frame.find('/', folder + sizeof("/lib")) + 1);
}

// Elides library frames, so that a deep stack of them does not hide the program's own.
std::string describe_stack(std::vector<std::string> frames, bool is_python) {
  // The frames outside the program's outermost one only started the program.
  if (const auto last = std::find_if(frames.rbegin(), frames.rend(), is_own_frame);
      is_python && last != frames.rend()) {
    frames.erase(last.base(), frames.end());
  }
  const auto own = is_python ? std::ranges::find_if(frames, is_own_frame) : frames.end();
  const size_t resume = own == frames.end() ? 0 : static_cast<size_t>(own - frames.begin());
  if (is_python) {
    std::ranges::transform(frames, frames.begin(), without_library_folder);
  }
  std::vector<std::string> lines;
  size_t i = 0;
  for (; i < frames.size() && lines.size() < kShownFrames; ++i) {
    if (i == 2 && resume > 3) {
      lines.push_back(fmt::format("... {} frames", resume - i));
      i = resume;
    }
    lines.push_back(frames[i]);
  }
  if (i < frames.size()) {
    lines.push_back(i + 1 == frames.size() ? frames[i] : fmt::format("... {} frames", frames.size() - i));
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace

bool has_finished(const RankStatus& status) { return status.end == RankStatus::End::kExited && status.status == 0; }

bool has_ended_badly(const RankStatus& status) {
  return status.end == RankStatus::End::kSignalled || (status.end == RankStatus::End::kExited && status.status != 0);
}

bool is_victim(const RankStatus& status) {
  if (has_finished(status) || !status.killed_for_memory.empty()) {
    return false;
  }
  // Any error that a rank raises after one of its collectives has failed is a consequence too.
  const bool lost = status.wait && status.wait->failed && !status.wait->awaited.empty();
  return lost || (status.error ? status.error->kind >= RankError::Kind::kLostPeer : status.wait && status.wait->failed);
}

std::vector<int> ranks_in(const std::vector<const RankStatus*>& statuses) {
  std::vector<int> ranks(statuses.size());
  std::ranges::transform(statuses, ranks.begin(), &RankStatus::rank);
  std::ranges::sort(ranks);
  return ranks;
}

std::string place_of(const RankStatus& status) {
  const bool is_python = !status.python_stack.empty();
  const std::vector<std::string>& stack = is_python ? status.python_stack : status.native_stack;
  // The C library's frames show how the rank waits, but not where.
  const auto own = std::ranges::find_if(
      stack, [&](const std::string& frame) { return is_python ? is_own_frame(frame) : !mentions(frame, {"(libc."}); });
  return own != stack.end() ? *own : (stack.empty() ? "" : stack.front());
}

void add_stack_details(const RankStatus& status, report::Finding& finding) {
  const bool raised = status.error && !status.error->stack.empty() && finding.cause != Cause::kHang;
  const std::vector<std::string>& python = raised ? status.error->stack : status.python_stack;
  if (!python.empty()) {
    finding.details.push_back({"stack", describe_stack(python, true)});
  }
  if (!status.native_stack.empty() && !raised &&
      (finding.cause == Cause::kSignal || finding.cause == Cause::kHang || python.empty())) {
    finding.details.push_back({"native", describe_stack(status.native_stack, false)});
  }
  const size_t shown = std::min(status.last_lines.size(), python.empty() ? size_t{8} : size_t{2});
  // A Python warning, which ends in the line of source that caused it, is long and seldom relevant.
  const bool is_warning = shown == 2 && !python.empty() && status.last_lines.back().starts_with("  ") &&
                          status.last_lines.end()[-2].find("Warning: ") != std::string::npos;
  if (shown > 0 && !raised && !is_warning) {
    finding.details.push_back({"log", fmt::format("{}", fmt::join(status.last_lines.end() - std::ptrdiff_t(shown),
                                                                  status.last_lines.end(), "\n"))});
  }
}

void add_victims(const JobStatus& job, const std::vector<int>& excluded, report::Finding& finding) {
  std::vector<int> victims;
  for (const RankStatus& status : job.ranks) {
    if ((is_victim(status) || status.end == RankStatus::End::kAlive) &&
        std::ranges::count(finding.ranks, status.rank) == 0 && std::ranges::count(excluded, status.rank) == 0) {
      victims.push_back(status.rank);
    }
  }
  if (!victims.empty()) {
    finding.details.push_back({"victims", report::describe_ranks(victims)});
  }
}

}  // namespace rankwise::failure
