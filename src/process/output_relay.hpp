#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "process/line_tagger.hpp"
#include "process/rank_group.hpp"

namespace rankwise::process {

/// Appends `bytes` and keeps the last 8 KB.
void append_to_tail(std::string& tail, const std::string& bytes);

/// Copies the ranks' standard output and error to the launcher's, tagged by rank, and to log files.
class OutputRelay {
 public:
  /// Takes the ranks' pipes. If `logs` names a folder, the untagged bytes go to rank-R.out and rank-R.err in it, or to
  /// rank-R.log for merged output.
  OutputRelay(std::vector<RankProcess>& ranks, int output, int errors, const std::filesystem::path& logs);
  /// Does not wait for a reader: what has not been written is lost.
  ~OutputRelay();

  /// Waits for at most `milliseconds` until a rank prints or one of `others` is readable, and passes the output on.
  /// Returns the ranks that printed. While a slow reader blocks the ranks, all of them count as printing.
  std::vector<int> pump(int milliseconds, const std::vector<int>& others);

  /// Passes on what the ranks have written so far, however slow the reader.
  void catch_up();

  /// After the ranks have ended: passes on the rest, and waits for the reader until `give_up` returns true.
  void finish(const std::function<bool()>& give_up);

  /// Whether any process may still write to a rank's streams.
  [[nodiscard]] bool has_writers() const;

  /// Adds the launcher's own lines to standard error, between the ranks'.
  void say(std::string lines);

  /// The end of what a rank printed on both streams.
  [[nodiscard]] std::string tail(int rank) const;

  /// The reason why a log is incomplete, or "".
  [[nodiscard]] const std::string& log_error() const { return log_error_; }

 private:
  struct Queue;
  struct Stream {
    int rank;
    base::Descriptor pipe;
    int destination;
    LineTagger tagger;
    std::string log_path{};
    base::Descriptor log = base::Descriptor();
  };

  size_t read_from(Stream& stream);
  void pass_on(const Stream& stream, std::string lines);

  std::vector<Stream> streams_;  // Each rank's output, then its errors.
  std::vector<std::string> tails_;
  std::vector<char> buffer_;
  std::string log_error_;
  std::shared_ptr<Queue> queue_;  // Shared with the writer, which a blocked reader can make outlast this object.
  std::thread writer_;
};

}  // namespace rankwise::process
