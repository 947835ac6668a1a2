#include "failure/blame/account.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace rankwise::failure {
namespace {

constexpr size_t kShownFrames = 6;

bool is_own_frame(const std::string& frame) {
  return frame.find("-packages/") == std::string::npos && frame.find("/lib/python") == std::string::npos &&
         !frame.starts_with('<');
}

std::string without_library_folder(const std::string& frame) {
  const size_t package = frame.rfind("-packages/");
  const size_t folder = package != std::string::npos ? package : frame.rfind("/lib/python");
  return folder == std::string::npos ? frame : frame.substr(frame.find('/', folder + sizeof("/lib")) + 1);
}

// A deep stack of library frames must not push the program's own out of sight.
std::string describe_stack(std::vector<std::string> frames, bool is_python) {
  // What called the program's outermost frame only started it.
  if (const auto last = std::find_if(frames.rbegin(), frames.rend(), is_own_frame);
      is_python && last != frames.rend()) {
    frames.erase(last.base(), frames.end());
  }
  const auto own = is_python ? std::ranges::find_if(frames, is_own_frame) : frames.end();
  const size_t resume = own == frames.end() ? 0 : static_cast<size_t>(own - frames.begin());
  std::vector<std::string> lines;
  size_t i = 0;
  for (; i < frames.size() && lines.size() < kShownFrames; ++i) {
    if (i == 2 && resume > 3) {
      lines.push_back(fmt::format("... {} frames", resume - i));
      i = resume;
    }
    lines.push_back(is_python ? without_library_folder(frames[i]) : frames[i]);
  }
  if (i < frames.size()) {
    lines.push_back(i + 1 == frames.size() ? (is_python ? without_library_folder(frames[i]) : frames[i])
                                           : fmt::format("... {} frames", frames.size() - i));
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace

bool has_finished(const RankStatus& story) { return story.end == RankStatus::End::kExited && story.status == 0; }

bool is_victim(const RankStatus& story) {
  if (has_finished(story) || !story.killed_for_memory.empty()) {
    return false;
  }
  // Whatever a rank raises after a collective has failed under it is a consequence too.
  const bool lost = story.wait && story.wait->failed && !story.wait->awaited.empty();
  return lost || (story.error ? story.error->kind >= RankError::Kind::kLostPeer : story.wait && story.wait->failed);
}

std::vector<int> ranks_in(const std::vector<const RankStatus*>& stories) {
  std::vector<int> ranks(stories.size());
  std::ranges::transform(stories, ranks.begin(), &RankStatus::rank);
  std::ranges::sort(ranks);
  return ranks;
}

std::string place_of(const RankStatus& story) {
  if (const auto own = std::ranges::find_if(story.python_stack, is_own_frame); own != story.python_stack.end()) {
    return *own;
  }
  if (!story.python_stack.empty()) {
    return story.python_stack.front();
  }
  // The C library's frames say how it waits, and not where.
  const auto caller = std::ranges::find_if(
      story.native_stack, [](const std::string& frame) { return frame.find("(libc.") == std::string::npos; });
  if (caller != story.native_stack.end()) {
    return *caller;
  }
  return story.native_stack.empty() ? "" : story.native_stack.front();
}

void add_whereabouts(const RankStatus& story, report::Finding& finding) {
  const bool raised = story.error && !story.error->stack.empty() && finding.cause != report::Cause::kHang;
  const std::vector<std::string>& python = raised ? story.error->stack : story.python_stack;
  if (!python.empty()) {
    finding.details.push_back({"stack", describe_stack(python, true)});
  }
  if (!story.native_stack.empty() && !raised &&
      (finding.cause == report::Cause::kSignal || finding.cause == report::Cause::kHang || python.empty())) {
    finding.details.push_back({"native", describe_stack(story.native_stack, false)});
  }
  const size_t shown = std::min(story.last_lines.size(), python.empty() ? size_t{8} : size_t{2});
  // Python's warnings end in the line of source that caused them. They are long, and seldom to the point.
  const bool is_warning = shown == 2 && !python.empty() && story.last_lines.back().starts_with("  ") &&
                          story.last_lines.end()[-2].find("Warning: ") != std::string::npos;
  if (shown > 0 && !raised && !is_warning) {
    finding.details.push_back({"log", fmt::format("{}", fmt::join(story.last_lines.end() - std::ptrdiff_t(shown),
                                                                  story.last_lines.end(), "\n"))});
  }
}

void add_victims(const JobStatus& job, const std::vector<int>& excepted, report::Finding& finding) {
  std::vector<int> victims;
  for (const RankStatus& story : job.ranks) {
    if ((is_victim(story) || story.end == RankStatus::End::kAlive) &&
        std::ranges::count(finding.ranks, story.rank) == 0 && std::ranges::count(excepted, story.rank) == 0) {
      victims.push_back(story.rank);
    }
  }
  if (!victims.empty()) {
    finding.details.push_back({"victims", report::describe_ranks(victims)});
  }
}

}  // namespace rankwise::failure
