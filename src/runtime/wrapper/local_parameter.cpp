#include "runtime/trainer/holding.hpp"

#include <map>

namespace rankwise::parallel {

Holding::Holding(const Parameter& parameter, const Parameter::Locals& locals) {
  const std::int64_t elements = c10::multiply_integers(parameter.shape);
  std::map<std::int64_t, at::Tensor> stretches;
  for (size_t i = 0; i < locals.size(); ++i) {
    const Piece& piece = parameter.pieces[i];
    // A piece is rows of `length` elements, which lie `stride` apart in the whole, from `first` on.
    std::int64_t first = 0;
    std::int64_t length = elements;
    std::int64_t stride = elements;
    if (const auto& cut = parameter.cut) {
      const Sizes widths = parameter.widths();
      const std::int64_t inner = c10::multiply_integers(at::IntArrayRef(parameter.shape).slice(cut->dim + 1));
      first = parameter.start_of(piece) * inner;
      length = widths[piece.block] * inner;
      stride = parameter.shape[cut->dim] / cut->parts * inner;
    }
    const at::Tensor flat = locals[i].reshape(-1);
    for (std::int64_t done = 0; done < flat.numel();) {
      const auto [row, column] = std::div(piece.begin + done, length);
      const std::int64_t count = std::min(length - column, flat.numel() - done);
      stretches[first + (row * stride) + column] = flat.narrow(0, done, count);
      done += count;
    }
  }
  Tensors parts{locals.front().new_empty({0})};
  for (const auto& [start, values] : stretches) {
    parts.push_back(values);
    if (runs.empty() || runs.back().first + runs.back().second != start) {
      runs.emplace_back(start, 0);
    }
    runs.back().second += values.numel();
  }
  data = at::cat(parts);
  is_whole = data.numel() == elements;
  data = is_whole ? data.view(parameter.shape) : data;
}

}  // namespace rankwise::parallel
