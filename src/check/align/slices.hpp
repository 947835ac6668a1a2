#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "check/judge/target.hpp"

namespace rankwise::check {

// A slice is all the elements with one index along `dim`: a row, a column, a sample of a batch.

using SliceHashes = std::vector<std::uint64_t>;

/// Equal values give equal hashes, whatever the dtype.
SliceHashes hash_slices(const tensor::TensorView& tensor, size_t dim);

/// Hashes each recorded tensor's slices once.
class SliceCache {
 public:
  const SliceHashes& of(const Source& source, size_t dim);

 private:
  std::map<std::pair<std::string, size_t>, SliceHashes> hashes_;
};

std::int64_t count_distinct(SliceHashes hashes);

/// Where each actual slice stands among the expected ones. Among equal slices it takes the longest run.
IndexMap match_exactly(const SliceHashes& actual, const SliceHashes& expected);

/// Maps each slice that `map` leaves out to the slice of `expected` that is far nearer to it than any other, if there
/// is one. Indices run through the `expected` tensors in turn. Gives up on very many or very short slices.
void match_nearly(const tensor::TensorView& actual, const std::vector<tensor::TensorView>& expected, size_t dim,
                  IndexMap& map);

/// Whether the shapes agree in every dimension but `dim`.
bool agree_beside(const tensor::Shape& first, const tensor::Shape& second, size_t dim);

/// The ways in which `size` indices are commonly cut out of `whole`: in chunks, in turn, or from both ends.
std::vector<IndexMap> common_cuts(std::int64_t size, std::int64_t whole);

}  // namespace rankwise::check
