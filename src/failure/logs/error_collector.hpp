#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "failure/logs/line_grammar.hpp"

namespace rankwise::failure {

/// Puts together what spans lines, for each writer apart: tracebacks with their chains and messages, and dumps of
/// stacks. Indentation plays no part, because pasted reports lose it. An exception that the program went on from, or
/// that only passes on another process's failure, is dropped.
class TracebackReader {
 public:
  explicit TracebackReader(std::function<void(Fact)> keep) : keep_(std::move(keep)) {}

  /// While this holds it must be given every line, and otherwise only those with a keyword.
  [[nodiscard]] bool is_busy() const { return !writers_.empty(); }

  /// `previous` is the line before. Takes the sightings that it completes: complaints, crashes and stacks.
  void read(const Utterance& utterance, std::vector<Sighting>& sightings, std::string_view previous);

  /// Hands over whatever is unfinished.
  void flush();

  /// The file began in the middle of a traceback.
  [[nodiscard]] bool began_midway() const { return began_midway_; }
  [[nodiscard]] std::int64_t survived() const { return survived_; }

  /// The process that a host's launcher is reporting on. A traceback in torchrun's summary is that one's.
  void set_subject(const Who& who);
  [[nodiscard]] std::optional<Who> subject_on(size_t host) const;

 private:
  struct Writer {
    std::int64_t last_heard = 0;
    std::optional<Who> owner;  // Of the next traceback.
    int open = 0;              // Tracebacks without prefixes may be shuffled together.
    int strays = 0;            // Lines since the last frame.
    bool is_chained = false;
    bool is_excused = false;
    bool is_headless = false;
    std::vector<std::string> frames;  // Outermost first.
    std::string source;               // The innermost frame's line of code.
    std::optional<Fact> raised;       // Its message may go on, and another exception may be chained to it.
    std::optional<Fact> cause;        // What `raised` is chained to.
    bool takes_message = false;
    int signs_of_life = 0;
    std::optional<Fact> dump;
    std::vector<std::string> dump_lines;
  };

  bool take(Writer& writer, const Utterance& utterance, const Fact& fact);
  bool read_dump(Writer& writer, std::string_view text);
  void open(Writer& writer, const Utterance& utterance, std::string_view previous, bool is_headless);
  void raise(Writer& writer, const Utterance& utterance, bool is_relayed);
  void read_aftermath(Writer& writer, const Utterance& utterance, bool is_known);
  static bool link_chain(Writer& writer);
  void close_dump(Writer& writer);
  void close_chain(Writer& writer);
  void retire(std::int64_t before);

  std::function<void(Fact)> keep_;
  std::map<Who, Writer> writers_;
  std::map<size_t, Who> subjects_;
  std::int64_t next_sweep_ = 0;
  std::int64_t survived_ = 0;
  bool began_midway_ = false;
};

/// The line reads like that of a program that is getting on with its work.
bool shows_progress(std::string_view text);

}  // namespace rankwise::failure
