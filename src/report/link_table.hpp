#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace rankwise::report {

/// The results of `rankwise links`, for each link and each operation.
struct LinkTable {
  struct Rank {
    std::string host;
    std::string device;
    std::string cpus;
  };

  struct Link {
    enum class State : std::uint8_t { kUntested, kOk, kWrong, kFailed };

    int sender = 0;
    int receiver = 0;
    State state = State::kUntested;
    double latency_seconds = 0;  ///< Zero when it was not timed.
    double bytes_per_second = 0;
    bool slow = false;
  };

  /// `wrong` and `lacking` (unsupported) list dtypes, sizes, layouts and reductions, or hold "everything".
  struct Operation {
    std::string name;
    int right = 0;           ///< The number of trials that passed.
    int over_bad_links = 0;  ///< The number of trials that failed because of a bad link.
    std::vector<std::string> wrong;
    std::vector<std::string> lacking;
  };

  std::string headline;
  std::string backend;
  std::vector<Rank> ranks;
  std::vector<Link> links;  ///< Every ordered pair of different ranks, by sender and then receiver.
  std::vector<Operation> operations;
};

const char* to_string(LinkTable::Link::State state);

/// The link matrix and the table of operations as text, each after an empty line.
std::string render_link_table(const LinkTable& table);

}  // namespace rankwise::report
