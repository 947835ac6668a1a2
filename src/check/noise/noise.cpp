#include "check/noise/noise.hpp"

#include <algorithm>

#include "check/trace/facts.hpp"

namespace rankwise::check {

tensor::DType precision_of(const Run& run) {
  // TF32 has the ten fraction bits of float16.
  tensor::DType coarsest = run.fact(facts::kTf32) ? tensor::DType::kF16 : tensor::DType::kF64;
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent& event : log.tensors) {
      const bool is_computed = event.role == Role::kOutput || event.role == Role::kInitial;
      if (is_computed && tensor::unit_roundoff(event.dtype) > tensor::unit_roundoff(coarsest)) {
        coarsest = event.dtype;
      }
    }
  }
  return coarsest;
}

void Noise::add(const Run& run, const Run& reference, int units) {
  is_measured_ = true;
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent& event : log.tensors) {
      const auto counterpart = RecordedTensor{&run, &log, &event}.find_in(reference, log.rank);
      if (!counterpart || event.hash.empty()) {
        continue;
      }
      const std::optional<tensor::Distance> error =
          event.distance ? event.distance : distance_between({&run, &log, &event}, *counterpart);
      if (error && error->non_finite == 0 && std::isfinite(error->error2)) {
        Size& size = sizes_[{log.rank, event.key}];
        size.whole = std::max(size.whole, std::sqrt(error->error2) / units);
        size.row = std::max(size.row, std::sqrt(error->row_error2) / units);
        size.drift = std::max(size.drift, std::abs(error->drift) / units);
      }
    }
  }
}

std::optional<Noise::Size> Noise::of(const TensorSum& value) const {
  Size sum;
  for (const RecordedTensor& term : value.terms) {
    const auto found = sizes_.find({term.log->rank, term.event->key});
    if (found == sizes_.end()) {
      return std::nullopt;
    }
    sum.whole += found->second.whole * value.weight;
    sum.row += found->second.row * value.weight;
    sum.drift += found->second.drift * value.weight;
  }
  return sum;
}

}  // namespace rankwise::check
