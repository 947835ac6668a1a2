#pragma once

#include <string>
#include <vector>

#include "report/report.hpp"

// The sentences that the text and the page share. Each renderer escapes them for its own medium.
namespace rankwise::report {

/// Two significant digits: "0.71", "2.4e-6", "inf".
std::string describe_number(double value);

/// "MISMATCH".
std::string capitals(Verdict verdict);

/// What follows the verdict on the first line.
std::string headline(const Report& report);

/// "step 0, init: proj.weight [10, 16], on ranks 2 and 3", less whatever is unknown.
std::string describe_place(const Finding& finding);

/// "scale: gradient is 2.000 times the reference's".
std::string describe_cause(const Finding& finding);

/// A finding's cause, its details and its size.
std::vector<Detail> evidence_of(const Finding& finding);

/// What follows the findings, apart from the command.
std::vector<Detail> context_of(const Report& report);

}  // namespace rankwise::report
