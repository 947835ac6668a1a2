#pragma once

#include "check/align/comparison.hpp"
#include "check/judge/printed_numbers.hpp"

// Holds the numbers that the ranks read from tensors against those that one process reads in the same line.
namespace rankwise::check {

/// A warning for each line, at its first step, whose number on one process is neither a rank's, nor between the ranks',
/// nor their sum. `repeats` are further runs of the reference, which show what rounding or the clock does to a number.
std::vector<report::Finding> find_wrong_numbers(const Comparison& comparison, const std::vector<const Run*>& repeats,
                                                const PrintedText& printed);

}  // namespace rankwise::check
