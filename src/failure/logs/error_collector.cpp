#include "failure/logs/traceback_reader.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <re2/re2.h>

#include <algorithm>
#include <csignal>
#include <limits>
#include <utility>

#include "failure/blame/stack_dump.hpp"
#include "failure/blame/traceback.hpp"

namespace rankwise::failure {
namespace {

using Kind = RankError::Kind;
using Weight = Fact::Weight;

constexpr size_t kMostWriters = 2048;
constexpr size_t kMostFrames = 48;
constexpr size_t kMostMessageLines = 16;
constexpr size_t kMostDumpLines = 400;
constexpr size_t kLongestKeptLine = 600;
constexpr size_t kLongestFrame = 240;
constexpr int kMostStrays = 24;
constexpr std::int64_t kPatience = 64;  // Lines, for each writer, after which a silent one is taken to have finished.

bool has(std::string_view text, const RE2& pattern) { return RE2::PartialMatch({text.data(), text.size()}, pattern); }

bool any_has(const std::vector<std::string>& lines, const RE2& pattern) {
  return std::ranges::any_of(lines, [&](const std::string& line) { return has(line, pattern); });
}

std::optional<std::string> frame_in(std::string_view text) {
  static const RE2 kPytest(R"((\S+\.py:\d+): (in \S+))");
  std::string place;
  std::string function;
  if (text.starts_with("File \"")) {
    return parse_traceback_frame("  " + clipped(text, kLongestFrame));
  }
  if (text.size() < kLongestFrame && RE2::FullMatch({text.data(), text.size()}, kPytest, &place, &function)) {
    return place + " " + function;
  }
  return std::nullopt;
}

// Without indentation, only its name tells an exception from a line of code or from another process's output.
bool names_exception(std::string_view text, bool is_due) {
  static const RE2 kUsual(R"(^(?:[\w<>]+\.)*(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt)(?::|$))");
  static const RE2 kOther(
      R"(^(?:(?:[\w<>]+\.)+(?:_?[A-Z][a-z]\w*|\w*error|timeout)|(?:[A-Z]+[a-z]+){2,}|Failed)(?:: |:?$))");
  static const RE2 kProse(R"(^(?:Error|\w*Warning|ChildFailedError$))");
  return (has(text, kUsual) || (is_due && has(text, kOther))) && !has(text, kProse);
}

Kind classify(const Fact& fact) {
  static const RE2 kContinued(R"((?i)nccl|:$)");
  static const RE2 kFigures(R"(^(?:Mismatched elements: \d|Greatest absolute difference|Not equal to tolerance))");
  std::string text = fact.text;
  if (has(text, kContinued)) {
    const auto last = fact.message.begin() + std::min<std::ptrdiff_t>(std::ssize(fact.message), 3);
    text += fmt::format(" {}", fmt::join(fact.message.begin(), last, " "));
  }
  const Kind kind = kind_of(text);
  return kind != Kind::kOwn ? kind : (any_has(fact.message, kFigures) ? Kind::kComparison : fact.kind);
}

bool excuses(std::string_view text) {
  static const RE2 kGoesOn(R"((?i)Exception ignored|--- Logging error|\bretry|\bignor(?:ed|ing)\b|fall(?:ing)? ?back)");
  static const RE2 kGivesUp(R"((?i)giving up|exhausted|no more|not retry)");
  return has(text, kGoesOn) && !has(text, kGivesUp);
}

// The last of a chain ended the process, but an earlier one may say why.
Fact join_chain(Fact cause, Fact effect) {
  const bool cause_tells = cause.kind != Kind::kOwn ? effect.kind == Kind::kOwn || effect.kind >= Kind::kLostPeer
                                                    : effect.kind >= Kind::kLostPeer;
  static const RE2 kWorkerKilled("is killed by signal");
  const Weight weight = std::max(cause.weight, effect.weight);
  const Who who = cause.weight == Weight::kFatal && effect.weight != Weight::kFatal ? cause.who : effect.who;
  Fact& chosen = cause_tells || has(cause.text, kWorkerKilled) ? cause : effect;
  chosen.weight = weight;
  chosen.who = who;
  return std::move(chosen);
}

}  // namespace

bool shows_progress(std::string_view text) {
  static const RE2 kProgress(
      R"((?i)\b(?:step|epoch|iter(?:ation)?|batch|loss)\b\W{1,3}\d|it/s|s/it|\b(?:succeeded|recovered|resum(?:ed|ing))\b)");
  return has(text, kProgress);
}

void TracebackReader::read(const Utterance& utterance, std::vector<Sighting>& sightings, std::string_view previous) {
  const std::string_view text = utterance.text;
  const std::int64_t now = utterance.place.order;
  if (now >= next_sweep_ || writers_.size() >= kMostWriters) {
    retire(writers_.size() >= kMostWriters ? now : now - kPatience * std::ssize(writers_));
    next_sweep_ = now + kPatience;
  }
  Writer& writer = writers_[utterance.who];
  const bool is_known = !sightings.empty();
  const bool is_relayed = std::ranges::any_of(sightings, [](const Sighting& sighting) {
    using enum Meaning;
    constexpr std::array kRelays{kEnded, kRaisedBy, kRelayed, kTimedOut, kCancelled};
    return std::ranges::count(kRelays, sighting.fact.meaning) > 0;
  });

  const bool is_due = writer.open > 0 && (writer.strays > 0 || utterance.is_marked);
  const bool is_bare_assert = utterance.is_marked && text.starts_with("assert ") && !writer.takes_message;
  bool advanced = true;
  if (read_dump(writer, text)) {
  } else if (text.ends_with("Traceback (most recent call last):")) {
    open(writer, utterance, previous, false);
  } else if (auto frame = frame_in(text)) {
    if (writer.open == 0) {
      open(writer, utterance, previous, true);
    }
    if (writer.frames.size() >= kMostFrames) {
      writer.frames.erase(writer.frames.begin() + kMostFrames / 2);
    }
    writer.frames.push_back(std::move(*frame));
    writer.strays = 0;
  } else if (is_bare_assert || names_exception(text, is_due)) {
    raise(writer, utterance, is_relayed);
  } else if (writer.open > 0 && writer.strays < kMostStrays) {
    writer.source = writer.strays++ == 0 ? clipped(text, kLongestFrame) : writer.source;
  } else {
    writer.open = 0;
    advanced = writer.takes_message;
    read_aftermath(writer, utterance, is_known);
  }
  std::erase_if(sightings, [&](const Sighting& sighting) { return take(writer, utterance, sighting.fact); });
  writer.last_heard = advanced || is_known ? now : writer.last_heard;
  if (writer.open == 0 && !writer.raised && !writer.cause && !writer.dump && !writer.owner) {
    writers_.erase(utterance.who);
  }
}

bool TracebackReader::take(Writer& writer, const Utterance& utterance, const Fact& fact) {
  static const RE2 kExitCodes("exit code to match|exit code .*but got");
  switch (fact.meaning) {
    case Meaning::kRaisedBy:
      // mp.spawn and RPC raise an exception with no words of its own, and name the process below it.
      if (writer.raised && writer.raised->text.ends_with(':') && writer.raised->message.size() <= 1) {
        writer.raised.reset();
      }
      close_chain(writer);
      writer.owner = fact.who;
      return true;
    case Meaning::kComplaint:
    case Meaning::kGrumble:
      close_chain(writer);
      writer.raised = fact;
      writer.raised->weight = fact.meaning == Meaning::kGrumble ? Weight::kLogged : Weight::kFatal;
      writer.raised->meaning = Meaning::kComplaint;
      writer.takes_message = fact.meaning == Meaning::kComplaint;
      return true;
    case Meaning::kCrashed:
    case Meaning::kStackOf:
      close_dump(writer);
      writer.dump = fact;
      writer.dump_lines = {clipped(utterance.text, kLongestFrame)};
      return true;
    case Meaning::kEnded:
      if (writer.raised && writer.raised->text.starts_with("AssertionError") && has(utterance.text, kExitCodes)) {
        writer.raised.reset();
      }
      return false;
    default:
      return fact.meaning == Meaning::kRelayed;
  }
}

bool TracebackReader::read_dump(Writer& writer, std::string_view text) {
  static const RE2 kPart(R"(^(?:File ".*", line \d+ in |(?:Current thread|Thread|Stack) .*most recent call first))");
  if (!has(text, kPart)) {
    return false;
  }
  if (writer.dump && writer.dump_lines.size() < kMostDumpLines) {
    writer.dump_lines.push_back((text.starts_with("File") ? "  " : "") + clipped(text, kLongestFrame));
  }
  return true;
}

void TracebackReader::open(Writer& writer, const Utterance& utterance, std::string_view previous, bool is_headless) {
  constexpr std::int64_t kFirstLines = 12;
  began_midway_ |= is_headless && utterance.place.line <= kFirstLines && utterance.is_hooked;
  writer.is_chained |= utterance.text.starts_with("Original");
  if (!link_chain(writer) && writer.open == 0) {
    close_chain(writer);
    writer.is_excused = excuses(previous) || excuses(utterance.lead);
  }
  if (utterance.lead.starts_with("traceback")) {
    writer.owner = subject_on(utterance.who.host);
  }
  writer.takes_message = false;
  writer.is_headless = is_headless;
  writer.frames.clear();
  writer.source.clear();
  writer.strays = 0;
  writer.open += 1;
}

void TracebackReader::raise(Writer& writer, const Utterance& utterance, bool is_relayed) {
  static const RE2 kOutermost(
      R"( in (?:<module>|_run_module_as_main)$|multiprocessing/process.py:\d+ in _bootstrap$|/common_distributed.py:)");
  static const RE2 kLauncher(
      R"(torch/distributed/(?:launch\.py|launcher/|elastic/(?:agent|rendezvous))|accelerate/commands/|deepspeed/launcher)");
  static const RE2 kHarness(" in _check_return_codes$");
  static const RE2 kCompares(R"(assert.*\b(?:allclose|torch\.equal|array_equal)\b)");
  const bool has_traceback = writer.open > 0;
  if (!has_traceback && writer.takes_message && writer.raised && writer.raised->text.ends_with(':')) {
    read_aftermath(writer, utterance, false);
    return;
  }
  if (!link_chain(writer) && writer.raised) {
    close_chain(writer);
  }
  writer.is_excused |= !has_traceback && excuses(utterance.text);
  Fact fact{.who = writer.owner.value_or(utterance.who),
            .place = utterance.place,
            .clock = utterance.clock,
            .text = (utterance.text.starts_with("assert") ? "AssertionError: " : "") +
                    clipped(utterance.text, kLongestKeptLine),
            .weight = Weight::kLogged};
  if (has_traceback) {
    fact.stack.assign(writer.frames.rbegin(), writer.frames.rend());
  }
  if (writer.owner || utterance.is_marked || (utterance.is_hooked && (writer.is_headless || !has_traceback))) {
    fact.weight = Weight::kFatal;
  } else if (fact.who.rank < 0 && any_has(fact.stack, kLauncher)) {
    fact.weight = Weight::kLauncher;
  } else if (!fact.stack.empty() && has(fact.stack.back(), kOutermost)) {
    fact.weight = utterance.is_hooked ? Weight::kFatal : Weight::kOutermost;
  }
  if (fact.text.starts_with("AssertionError") && (has(writer.source, kCompares) || has(fact.text, kCompares))) {
    fact.kind = Kind::kComparison;
  }
  writer.open = std::max(writer.open - 1, 0);
  writer.owner.reset();
  writer.signs_of_life = 0;
  writer.takes_message = !is_relayed && !any_has(fact.stack, kHarness);
  if (writer.takes_message) {
    writer.raised = std::move(fact);
  }
}

void TracebackReader::read_aftermath(Writer& writer, const Utterance& utterance, bool is_known) {
  static const RE2 kLink("^(?:During handling of the above exception|The above exception was the direct cause)");
  static const RE2 kRule(R"(^(?:[-=_]{5}|frame #|Exception raised from|To execute this test))");
  static const RE2 kPytestPlace(R"((\S+\.py:\d+): \w+)");
  const std::string_view text = utterance.text;
  if (text.empty()) {
    return;
  }
  if (has(text, kLink)) {
    writer.is_chained = true;
    writer.takes_message = false;
    return;
  }
  if (!is_known && shows_progress(text)) {
    for (auto& [who, other] : writers_) {
      other.signs_of_life += 1;
    }
  }
  if (!writer.raised) {
    return;
  }
  Fact& raised = *writer.raised;
  if (std::string place; raised.stack.empty() && text.size() < kLongestFrame &&
                         RE2::FullMatch({text.data(), text.size()}, kPytestPlace, &place)) {
    raised.stack = {place};
    writer.takes_message = false;
  }
  writer.takes_message &= !is_known && !has(text, kRule) && raised.message.size() < kMostMessageLines;
  if (writer.takes_message) {
    raised.message.push_back(clipped(text, kLongestKeptLine));
  }
}

bool TracebackReader::link_chain(Writer& writer) {
  if (!std::exchange(writer.is_chained, false) || !writer.raised) {
    return false;
  }
  writer.raised->kind = classify(*writer.raised);
  writer.cause = writer.cause ? join_chain(*writer.cause, *writer.raised) : *writer.raised;
  writer.raised.reset();
  return true;
}

void TracebackReader::close_dump(Writer& writer) {
  if (!writer.dump) {
    return;
  }
  if (const std::vector<StackDump> dumps = stack_dumps(writer.dump_lines); !dumps.empty()) {
    writer.dump->stack = telling_stack(dumps.front());
    writer.dump->stack.resize(std::min(writer.dump->stack.size(), kMostFrames));
  }
  keep_(*std::exchange(writer.dump, std::nullopt));
}

void TracebackReader::close_chain(Writer& writer) {
  std::optional<Fact> fact = std::exchange(writer.raised, std::nullopt);
  std::optional<Fact> cause = std::exchange(writer.cause, std::nullopt);
  writer.takes_message = false;
  if (fact) {
    fact->kind = classify(*fact);
    fact = cause ? join_chain(std::move(*cause), std::move(*fact)) : std::move(*fact);
  } else {
    fact = cause;
  }
  const bool is_excused = std::exchange(writer.is_excused, false);
  if (fact && fact->weight == Weight::kLogged && (is_excused || writer.signs_of_life >= 2)) {
    survived_ += 1;
  } else if (fact) {
    keep_(std::move(*fact));
  }
}

void TracebackReader::retire(std::int64_t before) {
  for (auto entry = writers_.begin(); entry != writers_.end();) {
    if (entry->second.last_heard >= before) {
      ++entry;
      continue;
    }
    close_chain(entry->second);
    close_dump(entry->second);
    entry = writers_.erase(entry);
  }
}

void TracebackReader::set_subject(const Who& who) {
  if (subjects_.size() >= kMostWriters) {
    subjects_.clear();
  }
  subjects_[who.host] = who;
}

std::optional<Who> TracebackReader::subject_on(size_t host) const {
  const auto found = subjects_.find(host);
  return found == subjects_.end() ? std::nullopt : std::optional(found->second);
}

void TracebackReader::flush() { retire(std::numeric_limits<std::int64_t>::max()); }

}  // namespace rankwise::failure
