#include "tensor/diagnose/diagnosis.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstdlib>

#include "report/describe.hpp"
#include "tensor/diagnose/patterns.hpp"

namespace rankwise::tensor {
namespace {

Pattern find_pattern(Evidence& evidence, const Region& region) {
  std::optional<Pattern> found = find_structure(evidence, region);
  found = found ? found : find_rounding(evidence, region);
  if (!region.shards.empty() && (!found || found->cause == report::Cause::kValues)) {
    return {report::Cause::kShard, "the error is confined to " + region.shards};
  }
  return found.value_or(Pattern{report::Cause::kValues, evidence.mismatch.wrong == 1
                                                            ? "one value differs"
                                                            : "the values differ in no simple pattern"});
}

/// The least number of two significant digits that is not below `value`, if there is one.
std::optional<double> rounded_up(double value) {
  if (!std::isfinite(value)) {
    return std::nullopt;
  }
  // The rounding goes through text, so that the result is exactly the number that a user gets by typing it.
  const std::string nearest = fmt::format("{:.1e}", value);
  const int exponent = std::stoi(nearest.substr(4)) - 1;
  for (int digits = (10 * (nearest[0] - '0')) + (nearest[2] - '0');; ++digits) {
    const double result = std::strtod(fmt::format("{}e{}", digits, exponent).c_str(), nullptr);
    if (result >= value) {
      return std::isfinite(result) ? std::optional(result) : std::nullopt;
    }
  }
}

std::string describe_size(const Diagnosis& diagnosis, DType dtype) {
  if (!std::isfinite(*diagnosis.error)) {
    return "the expected tensor's norm is zero, so the error has no relative size";
  }
  std::string text = fmt::format("error {} of the tensor's norm", report::describe_number(*diagnosis.error));
  if (const double unit = unit_roundoff(dtype); unit > 0) {
    text += fmt::format(", or {} rounding units of {}", report::describe_number(*diagnosis.error / unit),
                        name_of(part_of(dtype)));
  }
  return diagnosis.cause == report::Cause::kNonFinite ? text + ", over the finite elements" : text;
}

std::string describe_passing(const Diagnosis& diagnosis) {
  const char* lead = diagnosis.cause == report::Cause::kRounding || diagnosis.cause == report::Cause::kPrecision
                         ? "with"
                         : "only with";
  const auto& atol = diagnosis.passing_atol;
  const auto& rtol = diagnosis.passing_rtol;
  if (atol && rtol) {
    return fmt::format("{} atol={} or rtol={}, the other as it is", lead, *atol, *rtol);
  }
  return atol ? fmt::format("{} atol={}, and with no rtol alone", lead, *atol) : fmt::format("{} rtol={}", lead, *rtol);
}

void add_figures(Diagnosis& diagnosis, DType dtype) {
  const Mismatch& mismatch = diagnosis.mismatch;
  diagnosis.error = relative_error(mismatch);
  diagnosis.passing_atol = rounded_up(mismatch.passing_atol);
  diagnosis.passing_rtol = rounded_up(mismatch.passing_rtol);
  if (dtype != DType::kBool && diagnosis.error.value_or(0) > 0) {
    diagnosis.details.push_back({"size", describe_size(diagnosis, dtype)});
  }
  // PyTorch allows float8 no tolerance, and a tolerance that lets one wrong bool pass lets every bool pass.
  const bool tolerant = dtype != DType::kBool && !(is_floating(dtype) && size_of(dtype) == 1);
  if (mismatch.both_nan == mismatch.wrong) {
    diagnosis.details.push_back({"passes", "with equal_nan=True"});
  } else if (tolerant && (diagnosis.passing_atol || diagnosis.passing_rtol)) {
    diagnosis.details.push_back({"passes", describe_passing(diagnosis)});
  }
}

void report_race(Diagnosis& diagnosis) {
  const Mismatch& mismatch = diagnosis.mismatch;
  const char* who = "a tensor";
  if (mismatch.actual_changed != mismatch.expected_changed) {
    who = mismatch.actual_changed ? "actual" : "expected";
  } else if (mismatch.actual_changed) {
    who = "each tensor";
  }
  diagnosis.cause = report::Cause::kRace;
  diagnosis.summary = fmt::format("{} changed while it was compared, so something is still writing to it", who);
  diagnosis.details = {{"advice", "wait for the collective, stream or thread that writes it, and then compare"}};
}

}  // namespace

std::optional<Pattern> find_structure(Evidence& evidence, const Region& region) {
  std::optional<Pattern> found = find_non_finite(evidence);
  found = found ? found : find_zeros(evidence, region);
  // Rearrangements come before offsets: a misplaced block of a ramp such as torch.arange also fits an offset.
  found = found ? found : find_rearrangement(evidence);
  found = found ? found : find_factor_or_offset(evidence);
  return found ? found : find_lost_precision(evidence);
}

Diagnosis diagnose(const TensorSource& actual, const TensorSource& expected, const Tolerance& tolerance,
                   bool always_reread) {
  Pattern pattern;
  Region region;
  const auto examine = [&](const Mismatch& mismatch) {
    Evidence evidence(actual, expected, mismatch);
    region = locate(evidence);
    pattern = find_pattern(evidence, region);
  };
  Diagnosis diagnosis{.mismatch = find_mismatch(actual, expected, tolerance, {examine, always_reread})};
  if (diagnosis.mismatch.changed) {
    report_race(diagnosis);
    return diagnosis;
  }
  if (diagnosis.mismatch.close()) {
    return diagnosis;
  }
  diagnosis.cause = pattern.cause;
  diagnosis.summary = std::move(pattern.summary);
  if (diagnosis.mismatch.count > 1) {
    diagnosis.details.push_back({"where", std::move(region.text)});
  }
  add_figures(diagnosis, actual.dtype());
  if (diagnosis.cause == report::Cause::kRounding || diagnosis.summary.find("consistent with") != std::string::npos) {
    diagnosis.details.push_back(
        {"advice", "two tensors cannot prove that; `rankwise check` measures how much rounding a program has"});
  }
  return diagnosis;
}

}  // namespace rankwise::tensor
