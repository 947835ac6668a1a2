#include "base/proc.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>

#include "base/descriptor.hpp"
#include "base/integers.hpp"

namespace rankwise::base {
namespace {

std::vector<int> numbered_entries(const std::string& folder) {
  std::vector<int> numbers;
  std::error_code gone;
  for (std::filesystem::directory_iterator entry(folder, gone), end; !gone && entry != end; entry.increment(gone)) {
    if (const std::string name = entry->path().filename(); name.find_first_not_of("0123456789") == std::string::npos) {
      numbers.push_back(leading_integer(name));
    }
  }
  return numbers;
}

ProcStat read_stat(const std::string& folder, pid_t id) {
  const Descriptor file(open(fmt::format("{}/{}/stat", folder, id).c_str(), O_RDONLY | O_CLOEXEC));
  const std::string line = read_some(file.get());
  // The name, which is field 2, may itself hold spaces and parentheses.
  const size_t begin = line.find('(') + 1;
  const size_t end = line.rfind(')');
  std::istringstream rest(line.substr(end + 1));
  const std::vector<std::string> words(std::istream_iterator<std::string>(rest), {});
  if (words.size() < 20) {
    return {};
  }
  const auto field = [&](size_t number) { return leading_integer<clock_t>(words[number - 3]); };  // As in proc(5).
  return {.id = id,
          .name = line.substr(begin, end - begin),
          .state = words[0][0],
          .parent = static_cast<pid_t>(field(4)),
          .ticks = field(14) + field(15),
          .reaped_ticks = field(16) + field(17),
          .start = static_cast<std::uint64_t>(field(22))};
}

std::vector<ProcStat> stats_in(const std::string& folder) {
  std::vector<ProcStat> stats;
  for (const pid_t id : numbered_entries(folder)) {
    if (ProcStat stat = read_stat(folder, id); stat.id != 0) {
      stats.push_back(std::move(stat));
    }
  }
  return stats;
}

}  // namespace

ProcStat stat_of(pid_t pid) { return read_stat("/proc", pid); }

std::vector<ProcStat> all_processes() { return stats_in("/proc"); }

std::vector<ProcStat> threads_of(pid_t pid) { return stats_in(fmt::format("/proc/{}/task", pid)); }

std::map<std::string, std::string> proc_fields(const std::string& file) {
  std::map<std::string, std::string> fields;
  std::ifstream stream(file);
  for (std::string name, value; std::getline(stream, name, ':') && std::getline(stream, value);) {
    fields[name] = value.erase(0, value.find_first_not_of(" \t"));
  }
  return fields;
}

ProcStatus status_of(pid_t pid) {
  auto fields = proc_fields(fmt::format("/proc/{}/status", pid));
  return {.parent = leading_integer(fields["PPid"]),
          .is_running = fields["State"].starts_with('R'),
          .is_stopped = fields["State"].starts_with('T') || fields["State"].starts_with('t'),
          .is_dumping_core = fields["CoreDumping"] == "1",
          .voluntary_switches = leading_integer<std::int64_t>(fields["voluntary_ctxt_switches"]),
          .peak_memory = leading_integer<std::int64_t>(fields["VmHWM"]) * 1024,
          .handled_signals = leading_integer<std::uint64_t>(fields["SigCgt"], 16)};
}

bool is_asleep(pid_t pid) {
  std::string function;
  std::ifstream(fmt::format("/proc/{}/wchan", pid)) >> function;
  return function.find("nanosleep") != std::string::npos;
}

std::string executable_of(pid_t pid) {
  std::error_code gone;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/exe", pid), gone).filename();
}

std::vector<int> open_descriptors() {
  std::vector<int> listed = numbered_entries("/proc/self/fd");
  std::erase_if(listed, [](int fd) { return fcntl(fd, F_GETFD) < 0; });  // The descriptor of the listing itself.
  return listed;
}

}  // namespace rankwise::base
