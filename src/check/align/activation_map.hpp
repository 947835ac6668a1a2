#pragma once

#include <optional>
#include <vector>

#include "check/judge/passes.hpp"

namespace rankwise::check {

/// A cut that is known to be in use: by a module's parameters, a DTensor, or an earlier activation of the pass.
struct KnownCut {
  IndexMap cut;
  std::int64_t whole = 0;
  bool is_declared = false;  ///< By the DTensor that is being aligned.
};

struct Fit {
  Spans spans;
  Alignment alignment = Alignment::kGuessed;
  bool contested = false;  ///< The values fit another cut.
  bool per_batch = false;  ///< It has no dimension for the samples, though the batches differ.
};

/// Aligns an activation with the reference's, trying each way to cut its dimensions on a sample of its elements.
/// Adds the cuts that prove right to `known`.
std::optional<Fit> fit_activation(const tensor::TensorView& actual, const tensor::TensorView& expected,
                                  const Share& share, std::vector<KnownCut>& known);

}  // namespace rankwise::check
