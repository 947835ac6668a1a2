#include "check/driver/other_hosts.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <thread>

#include "base/atomic_file.hpp"
#include "base/error.hpp"
#include "base/host.hpp"
#include "process/child.hpp"
#include "process/process_tree.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Clock = std::chrono::steady_clock;
using std::chrono::seconds;

constexpr const char* kFolder = "hosts";
constexpr const char* kOrder = "order";
constexpr std::chrono::milliseconds kPoll{100};
constexpr seconds kBeat{1};
constexpr seconds kJoining{600};  // As long as torchrun's rendezvous waits.
// NFS may show a file's old content for a minute. Between runs the leader may compare for a long time.
constexpr seconds kSilenceInRun{150};
constexpr seconds kSilenceBetweenRuns{1800};
constexpr int kErrorStatus = 2;

void write_json(const fs::path& file, const json& content) {
  base::AtomicFile output(file);
  output.append(content.dump(-1, ' ', false, json::error_handler_t::replace));
  output.publish();
}

json read_json(const fs::path& file) {
  json content = json::parse(std::ifstream(file), nullptr, /*allow_exceptions=*/false);
  return content.is_object() ? content : json::object();
}

class Follower {
 public:
  Follower(const fs::path& out, std::vector<std::string> command)
      : out_(fs::absolute(out)), command_(std::move(command)), name_(fmt::format("{:08x}", std::random_device()())) {
    process::adopt_orphans();
  }
  ~Follower() { process::end_descendants(); }
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;

  // An order that does not list this host is left from an earlier check, or is of one that has all its hosts.
  std::optional<LeadersReport> poll() {
    const json order = read_json(out_ / kFolder / kOrder);
    if (order.contains("hosts") && order["hosts"].contains(name_) && order != order_) {
      heard_ = Clock::now();
      if (order.contains("report")) {
        return LeadersReport{order["report"].at("text"), order["report"].at("json"), order["report"].at("status")};
      }
      if (std::exchange(order_, order).value("number", json()) != order.at("number")) {
        obey();
      }
    }
    const seconds limit =
        order_.empty() ? kJoining : (order_.contains("wrapper") ? kSilenceInRun : kSilenceBetweenRuns);
    if (Clock::now() - heard_ > limit) {
      throw base::Error(
          fmt::format("the leading host has not written to {} for {} s; start the same check on every host, with an "
                      "--out that all share",
                      out_.string(), limit.count()));
    }
    answer();
    return std::nullopt;
  }

 private:
  void obey() {
    process::end_descendants();
    if (!order_.contains("wrapper")) {
      return;
    }
    auto words = order_["wrapper"].get<std::vector<std::string>>();
    const fs::path log = fs::path(words.back()) / "logs" / fmt::format("rank-host-{}.log", name_);
    words.front() = fs::read_symlink("/proc/self/exe");
    words.insert(words.end(), command_.begin(), command_.end());
    std::ranges::copy(order_.at("arguments").get<std::vector<std::string>>(), std::back_inserter(words));
    const base::Descriptor output(::open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (!output) {
      base::throw_errno(
          fmt::format("cannot write {}; the output folder must have one path on all hosts", log.string()));
    }
    process::start_child(words, {.output = output.get(), .errors = output.get()});
  }

  void answer() {
    const json number = order_.empty() ? json() : order_.at("number");
    if (number == answered_ && Clock::now() - answered_at_ < kBeat) {
      return;
    }
    try {
      write_json(out_ / kFolder / name_, {{"host", base::host_name()}, {"number", number}, {"beat", ++beat_}});
      answered_ = number;
      answered_at_ = Clock::now();
    } catch (const base::Error&) {
      // The leader has yet to make the folder, or is clearing it.
      if (!order_.empty()) {
        throw;
      }
    }
  }

  fs::path out_;
  std::vector<std::string> command_;
  std::string name_;
  json order_ = json::object();
  json answered_;
  int beat_ = 0;
  Clock::time_point heard_ = Clock::now();
  Clock::time_point answered_at_;
};

}  // namespace

OtherHosts::OtherHosts(process::Workspace& workspace, int count, const std::vector<std::string>& command,
                       std::function<void(const std::string&)> progress)
    : folder_(workspace.claim(kFolder)),
      command_(command),
      progress_(std::move(progress)),
      order_{{"number", 0}, {"beat", 0}, {"hosts", json::object()}} {
  fs::create_directory(folder_);
  json& hosts = order_["hosts"];
  for (const auto start = Clock::now(); std::ssize(hosts) < count; std::this_thread::sleep_for(kPoll)) {
    progress_(fmt::format("waiting for {} of {} other hosts", count - std::ssize(hosts), count));
    for (const auto& entry : fs::directory_iterator(folder_)) {
      if (const json answer = read_json(entry.path());
          answer.contains("host") && !entry.path().has_extension() && std::ssize(hosts) < count) {
        hosts[entry.path().filename().string()] = answer["host"];
      }
    }
    if (Clock::now() - start > kJoining) {
      throw base::Error(fmt::format(
          "only {} of {} other hosts joined in {} s; start the same check on every host, with an --out that all share",
          hosts.size(), count, kJoining.count()));
    }
  }
  publish();
}

OtherHosts::~OtherHosts() {
  try {
    if (!order_.contains("report")) {
      finish({.text = fmt::format("the check ended with an error on {}, which says why\n", base::host_name()),
              .status = kErrorStatus});
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the others then give up after their silence.
  }
}

void OtherHosts::publish() {
  order_["beat"] = order_["beat"].get<int>() + 1;
  write_json(folder_ / kOrder, order_);
  published_ = Clock::now();
}

void OtherHosts::keep_in_touch() {
  if (Clock::now() - published_ < kBeat) {
    return;
  }
  publish();
  for (const auto& [name, host] : order_["hosts"].items()) {
    auto& [last, time] = answers_[name];
    if (const json answer = read_json(folder_ / name); std::exchange(last, answer) != answer) {
      time = Clock::now();
    } else if (Clock::now() - time > kSilenceInRun) {
      throw base::Error(
          fmt::format("the check on {} has ended or cannot write to {}", host.get<std::string>(), folder_.string()));
    }
  }
}

bool OtherHosts::have_obeyed() const {
  return std::ranges::all_of(order_["hosts"].get_ref<const json::object_t&>(), [&](const auto& host) {
    return read_json(folder_ / host.first).value("number", json()) == order_["number"];
  });
}

void OtherHosts::begin_run(const std::vector<std::string>& wrapper, const std::vector<std::string>& command) {
  const auto [unmatched, gained] = std::ranges::mismatch(command_, command);
  if (unmatched != command_.end()) {
    throw base::Error("the other hosts can only run their own command; give --reference one that runs on this host");
  }
  order_.update({{"number", order_["number"].get<int>() + 1},
                 {"wrapper", wrapper},
                 {"arguments", std::vector(gained, command.end())}});
  publish();
}

void OtherHosts::end_run() {
  order_.erase("wrapper");
  order_["number"] = order_["number"].get<int>() + 1;
  for (publish(); !have_obeyed(); std::this_thread::sleep_for(kPoll)) {
    progress_("waiting for the other hosts");
    keep_in_touch();
  }
}

void OtherHosts::finish(const LeadersReport& report) {
  order_["report"] = {{"text", report.text}, {"json", report.json}, {"status", report.status}};
  publish();
}

LeadersReport follow_leader(const fs::path& out, const std::vector<std::string>& command,
                            const std::function<void(const std::string&)>& progress) {
  for (Follower follower(out, command);; std::this_thread::sleep_for(kPoll)) {
    progress("following the leading host");
    if (std::optional<LeadersReport> report = follower.poll()) {
      return *std::move(report);
    }
  }
}

}  // namespace rankwise::check
