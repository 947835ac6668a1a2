#pragma once

#include <variant>

#include "rankwise/mesh.hpp"

namespace rankwise {

/// Every rank along the mesh's dimension has the same values.
struct Replicate {
  bool operator==(const Replicate&) const = default;
};

/// The ranks hold chunks of dimension `dim`, cut as by PyTorch's DTensor: the last ones may be shorter, or empty.
struct Shard {
  std::int64_t dim = 0;
  bool operator==(const Shard&) const = default;
};

/// The values are the sum of the ranks'.
struct Partial {
  bool operator==(const Partial&) const = default;
};

/// A tensor that is spread over a mesh, with one placement for each of the mesh's dimensions. Autograd does not follow
/// it. All ranks of the mesh must call `distribute`, `redistribute` and `gather` alike.
class DTensor {
 public:
  using Placement = std::variant<Replicate, Shard, Partial>;

  /// Shares `local`, which must have the shape that the placements give this rank.
  DTensor(const at::Tensor& local, Mesh mesh, std::vector<Placement> placements, at::IntArrayRef shape);

  /// The values are those of the mesh's first rank. The others give a tensor of the same shape and dtype.
  [[nodiscard]] static DTensor distribute(const at::Tensor& whole, const Mesh& mesh, std::vector<Placement> placements);

  [[nodiscard]] DTensor redistribute(std::vector<Placement> placements) const;

  /// The whole tensor, on every rank.
  [[nodiscard]] at::Tensor gather() const;

  [[nodiscard]] const at::Tensor& local() const { return local_; }
  [[nodiscard]] at::IntArrayRef shape() const { return shape_; }
  [[nodiscard]] const std::vector<Placement>& placements() const { return placements_; }

 private:
  at::Tensor local_;
  Mesh mesh_;
  std::vector<Placement> placements_;
  std::vector<std::int64_t> shape_;
};

}  // namespace rankwise
