#include "failure/evidence/python_process.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.hpp"
#include "base/integers.hpp"
#include "base/json_lines.hpp"
#include "failure/blame/stack_dump.hpp"
#include "failure/blame/traceback.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Frames = std::vector<std::string>;
using Raised = PythonProcess::Raised;

constexpr int kPythonLogVersion = 1;
constexpr int kMostPythonRanks = 1 << 20;

bool is_consequence(const Raised& raised) { return raised.error.kind >= RankError::Kind::kLostPeer; }

// RPC begins an exception that it passes on with "On WorkerInfo(id=1, name=trainer1):". Returns the innermost id.
std::optional<int> remote_rank_in(std::string_view text) {
  constexpr std::string_view kLead = "On WorkerInfo(id=";
  const size_t at = text.rfind(kLead);
  return at == text.npos ? std::nullopt : std::optional(base::leading_integer(text.substr(at + kLead.size())));
}

int rank_in(const json& event) {
  const int rank = event.at("rank");
  if (rank < 0 || rank >= kMostPythonRanks) {
    throw std::out_of_range(fmt::format("there is no rank {}", rank));
  }
  return rank;
}

class Reader {
 public:
  explicit Reader(const fs::path& file) { process_.file = file; }

  /// Returns nullopt if the process has only just created its file.
  std::optional<PythonProcess> read() {
    int number = 0;
    int version = kPythonLogVersion;
    base::read_json_lines(process_.file, [&](const json& event) {
      version = ++number == 1 ? event.at("version").get<int>() : version;
      if (version == kPythonLogVersion) {
        number == 1 ? take_start(event) : take(event);
      }
    });
    if (version != kPythonLogVersion) {
      throw base::Error(fmt::format("{} has version {}, and this Rankwise reads version {}", process_.file.string(),
                                    version, kPythonLogVersion));
    }
    read_stacks();
    return number == 0 ? std::nullopt : std::optional(process_);
  }

 private:
  void take_start(const json& event) {
    process_.pid = event.at("pid");
    process_.identity = event.at("identity");
    process_.signal = event.at("signal");
    process_.started = event.at("time");
    process_.rank = rank_in(event);
    process_.nested = event.at("nested");
    main_thread_ = event.at("thread");
    process_.cwd = event.at("cwd").get<std::string>() + "/";
    process_.package = event.at("package").get<std::string>() + "/";
  }

  void take(const json& event) {
    const std::string kind = event.at("event");
    const double time = event.value("time", 0.0);
    if (kind == "group") {
      process_.group_rank = rank_in(event);
      process_.group_world = std::min(event.at("world").get<int>(), kMostPythonRanks);
      process_.rank = process_.nested ? process_.group_rank : process_.rank;
    } else if (kind == "exception") {
      process_.at_end.raised = root_of(event.at("chain"), time);
    } else if (kind == "thread") {
      process_.at_end.raised_in_thread = root_of(event.at("chain"), time);
    } else if (kind == "exit") {
      process_.at_end.exit = exit_of(event, time);
    } else if (kind == "crash") {
      process_.fatal_signal = event.at("signal");
      process_.native_stack = event.at("stack");
    } else if (kind == "asked") {
      process_.when_asked = process_.at_end;
      process_.polls = event.value("polls", false);
    } else if (kind == "answer") {
      take_answer(event, process_.when_asked ? *process_.when_asked : process_.when_asked.emplace(process_.at_end));
    }
  }

  // An exception that is still being handled gets no time, because it may have been raised long ago.
  void take_answer(const json& event, PythonProcess::Snapshot& snapshot) const {
    if (event.contains("chain") && !snapshot.raised) {
      snapshot.raised = root_of(event.at("chain"), std::nullopt);
      if (snapshot.raised) {
        snapshot.raised->caught = event.at("chain").at(0).at("fate") == "caught";
      }
    }
    if (event.contains("status") && !snapshot.exit) {
      snapshot.exit = exit_of(event, event.at("exited"));
    }
  }

  [[nodiscard]] PythonProcess::Exit exit_of(const json& event, double time) const {
    const json& status = event.at("status");
    return {status.is_null() ? std::nullopt : std::optional(status.get<int>()), time,
            shown_frames(process_, event.at("stack"))};
  }

  [[nodiscard]] Raised link_of(const json& link, std::optional<double> time) const {
    const std::string text = link.at("text");
    Frames lines = clean_lines(text);
    Frames stack = link.at("stack");
    Raised raised;
    RankError& error = raised.error;
    // RPC and DataLoader pass on another process's exception with its traceback in the message.
    if (const auto original = last_traceback(lines)) {
      raised.remote_rank = remote_rank_in(text);
      error = original->error;
      stack.resize(raised.remote_rank ? 0 : stack.size());
      stack.insert(stack.begin(), error.where);
    } else {
      // Some backends give the reason only on a later line, and some messages begin with a line break.
      lines.resize(3);
      error.kind = kind_of(lines[0] + " " + lines[1] + " " + lines[2]);
      error.text = lines[0].ends_with(':') && !lines[1].empty() ? lines[0] + " " + lines[1] : lines[0];
    }
    error.stack = shown_frames(process_, stack);
    error.where = error.stack.empty() ? "" : error.stack.front();
    error.time = time;
    return raised;
  }

  // The root cause in a chain, which runs from the exception that surfaced back to the first one raised.
  [[nodiscard]] std::optional<Raised> root_of(const json& chain, std::optional<double> time) const {
    std::optional<Raised> root;
    bool dealt_with = false;
    for (const json& entry : chain) {
      const Raised link = link_of(entry, time);
      const std::string fate = entry.at("fate");
      dealt_with |= root && fate == "caught";
      const bool came_first = fate == "cleanup" || link.error.kind == RankError::Kind::kMemory ||
                              (fate == "passed" && root && is_consequence(*root));
      if (!root || is_consequence(link) || link.remote_rank || (came_first && !dealt_with)) {
        root = link;
      }
    }
    return root;
  }

  void read_stacks() {
    std::ostringstream text;
    text << std::ifstream(stacks_file(process_)).rdbuf();
    for (const StackDump& dump : stack_dumps(clean_lines(text.str()))) {
      const Frames stack = shown_frames(process_, relevant_stack(dump, main_thread_));
      if (dump.fatal_signal != 0) {
        process_.fatal_signal = dump.fatal_signal;
        process_.fatal_stack = stack;
      } else if (process_.stack.empty() || dump.threads.front().id != 0) {
        // The dump at SIGTERM has only one thread, and must not replace a dump of all threads.
        process_.stack = stack;
      }
    }
  }

  PythonProcess process_;
  std::uint64_t main_thread_ = 0;
};

}  // namespace

std::vector<PythonProcess> read_python_processes(const std::vector<fs::path>& folders) {
  std::vector<PythonProcess> processes;
  std::error_code absent;
  for (const fs::path& folder : folders) {
    for (const auto& entry : fs::directory_iterator(folder, absent)) {
      if (auto process = entry.path().extension() == ".python" ? Reader(entry.path()).read() : std::nullopt) {
        processes.push_back(std::move(*process));
      }
    }
  }
  std::ranges::sort(processes, {}, &PythonProcess::started);
  return processes;
}

Frames shown_frames(const PythonProcess& process, Frames frames) {
  std::erase_if(frames, [&](const std::string& frame) {
    return frame.starts_with(process.package) || frame.starts_with("<frozen runpy>") ||
           frame.starts_with("<frozen _sitebuiltins>");
  });
  for (std::string& frame : frames) {
    if (frame.starts_with(process.cwd) && frame.find("/lib/python") == std::string::npos) {
      frame.erase(0, process.cwd.size());
    }
  }
  return frames;
}

fs::path stacks_file(const PythonProcess& process) { return fs::path(process.file).replace_extension(".stacks"); }

void log_stack_request(const PythonProcess& process, bool polls) {
  std::ofstream(process.file, std::ios::app) << json{{"event", "asked"}, {"polls", polls}}.dump() + "\n";
}

void log_crash(const PythonProcess& process, int signal, const std::vector<std::string>& native_stack) {
  const json event{{"event", "crash"}, {"signal", signal}, {"stack", native_stack}};
  std::ofstream(process.file, std::ios::app) << event.dump(-1, ' ', false, json::error_handler_t::replace) + "\n";
}

}  // namespace rankwise::failure
