#pragma once

#include "check/align/samples.hpp"

// Finds which elements of the reference's activation a rank's activation holds.
namespace rankwise::check {

/// A split of one dimension that a module's parameters, a DTensor, or an earlier activation of the pass has.
struct KnownSplit {
  IndexMap indices;
  std::int64_t whole = 0;
  bool is_declared = false;  ///< The split is that of the DTensor that is being aligned.
};

struct ActivationMap {
  std::vector<IndexMap> maps;  ///< For each dimension. An empty one is the identity.
  Spans spans;
  Alignment alignment = Alignment::kGuessed;
  bool is_ambiguous = false;  ///< As in TensorPair.
  bool per_batch = false;     ///< As in TensorPair.
};

/// Tries each way to split the dimensions on a sample of the elements. Adds the splits that prove right to `known`.
std::optional<ActivationMap> align_activation(const tensor::TensorView& actual, const tensor::TensorView& reference,
                                              const SampleMap& sample_map, std::vector<KnownSplit>& known);

/// The same for recorded tensors. Sketches can be aligned if they differ only in their rows, or only in their columns.
/// If they cannot, `needs_whole` is set.
std::optional<ActivationMap> align_activation(const RecordedTensor& actual, const RecordedTensor& reference,
                                              const SampleMap& sample_map, std::vector<KnownSplit>& known,
                                              bool& needs_whole);

}  // namespace rankwise::check
