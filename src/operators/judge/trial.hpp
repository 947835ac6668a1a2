#pragma once

#include "operators/judge/assessor.hpp"

// Further runs of a call, and what they show.
namespace rankwise::operators {

struct Evidence {
  enum class Kind : std::uint8_t { kWrong, kDamage, kUnrepeatable };

  Kind kind = Kind::kWrong;
  double ratio = 0;
  /// For kDamage, these are the elements of the whole storage of the operand. For kUnrepeatable, `expected` is from an
  /// earlier run.
  WrongOutput values;
};

/// What is needed to run and to judge variants of one call.
struct Device {
  Kernel kernel;
  double allowed_unit = 0;
};

/// What is wrong with `repeat`. If its outputs have the bits of `right`, which has passed, they need no assessment.
std::optional<Evidence> examine(const Call& call, Assessor& assessor, const Repeat& repeat, const Outputs* right);

/// Whether up to `runs` runs of `call` show a fault of that kind. Nothing if the CPU or the device refuses the call.
std::optional<Evidence> reproduce(const Call& call, const Device& device, const Outputs& like, Evidence::Kind kind,
                                  int runs);

/// How a fault behaves when the call is made again.
struct Conditions {
  int faulty_repeats = 0;  ///< Of tuning::kConfirmations.
  bool needs_strides = false;
  bool needs_grad_mode = false;
  bool arrives_late = false;
};

Conditions find_conditions(const Call& call, const Evidence& evidence, const Device& device, const Outputs& like);

}  // namespace rankwise::operators
