#pragma once

#include "check/align/line_tensors.hpp"
#include "check/align/tensor_pair.hpp"

// Matches the slices of two tensors by their values. A slice is all the elements with one index along a dimension: a
// row, a column, or a sample of a batch.
namespace rankwise::check {

using SliceHashes = std::vector<std::uint64_t>;

/// Equal values give equal hashes, whatever the dtype.
SliceHashes hash_slices(const tensor::TensorView& tensor, size_t dim);

/// Hashes each recorded tensor's slices once.
class SliceCache {
 public:
  /// `form` must have the dimension `dim`.
  const SliceHashes& of(const RecordedTensor& source, size_t dim, const LineForm& form = {});

 private:
  std::map<std::tuple<std::string, size_t, LineForm>, SliceHashes> hashes_;
};

std::int64_t count_distinct(SliceHashes hashes);

/// The reference's index of each actual slice. Among equal slices, the longest consecutive run wins.
IndexMap match_exactly(const SliceHashes& actual, const SliceHashes& reference);

/// Maps each unmapped slice to the reference's slice that is far nearer to it than any other, if there is one. Indices
/// run through the `reference` tensors in turn. Does nothing for very many or very short slices.
void match_nearly(const tensor::TensorView& actual, const std::vector<tensor::TensorView>& reference, size_t dim,
                  IndexMap& map);

/// Whether the shapes agree in every dimension but `dim`.
bool agree_except(const tensor::Shape& first, const tensor::Shape& second, size_t dim);
std::optional<size_t> only_differing_dim(const tensor::Shape& actual, const tensor::Shape& reference);

/// The usual ways to take `size` of `whole` indices: a chunk, every n-th index, or a chunk from each end (zigzag).
std::vector<IndexMap> common_splits(std::int64_t size, std::int64_t whole);

}  // namespace rankwise::check
