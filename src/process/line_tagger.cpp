#include "process/line_tagger.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::process {

LineTagger::LineTagger(int rank) : tag_(fmt::format("[rank{}]:", rank)) {}

void LineTagger::feed(std::string_view bytes, double now, std::string& lines) {
  size_t newline = bytes.find('\n');
  size_t carriage_return = bytes.find('\r');
  size_t start = 0;
  for (size_t end = 0; (end = std::min(newline, carriage_return)) != std::string_view::npos; start = end + 1) {
    if (end == newline) {
      end_line(bytes.substr(start, end - start), lines);
      newline = bytes.find('\n', end + 1);
    } else {
      end_state(bytes.substr(start, end - start), now, lines);
      carriage_return = bytes.find('\r', end + 1);
    }
  }
  partial_ += bytes.substr(start);
  if (partial_.size() > kLongestLine) {
    // Keep the last whole UTF-8 character, so that none is cut in two and a later newline adds no empty line.
    size_t cut = partial_.size() - 1;
    while (cut + 4 > partial_.size() && (static_cast<unsigned char>(partial_[cut]) & 0xC0U) == 0x80) {
      --cut;
    }
    emit(std::string_view(partial_).substr(0, cut), lines);
    partial_.erase(0, cut);
  }
}

void LineTagger::finish(std::string& lines) {
  if (!unfinished().empty()) {
    end_line("", lines);
  }
}

void LineTagger::emit(std::string_view line, std::string& lines) const {
  // PyTorch tags its own tracebacks and warnings in the same way.
  if (!line.starts_with(tag_)) {
    lines += tag_;
    lines += ' ';
  }
  lines += line;
  lines += '\n';
}

void LineTagger::end_line(std::string_view rest, std::string& lines) {
  const std::string_view line = partial_.empty() ? rest : partial_.append(rest);
  if (!line.empty() || !is_in_bar_) {
    emit(line, lines);
  } else if (!bar_.empty()) {
    emit(bar_, lines);
  }
  partial_.clear();
  bar_.clear();
  is_in_bar_ = false;
}

void LineTagger::end_state(std::string_view rest, double now, std::string& lines) {
  constexpr double kSecondsBetweenStates = 1;
  if (partial_.append(rest).empty()) {
    return;
  }
  is_in_bar_ = true;
  bar_.swap(partial_);
  partial_.clear();
  if (now >= next_state_) {
    next_state_ = now + kSecondsBetweenStates;
    emit(bar_, lines);
    bar_.clear();
  }
}

}  // namespace rankwise::process
