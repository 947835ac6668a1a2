#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rankwise/comm.hpp"

namespace rankwise {
namespace runtime {
struct MeshContext;
}  // namespace runtime

/// The options that decide the bits of a training run. With the same options, every layout gives the same results.
struct MeshOptions {
  /// The number in one step, over all ranks. A multiple of dp x fsdp; 0 means that product.
  std::int64_t microbatches = 0;
  /// Into how many blocks tensor parallelism cuts an axis. A multiple of tp; 0 means tp.
  std::int64_t blocks = 0;
  /// Whether the activations between tensor-parallel layers are split along the sequence. This changes no bit.
  bool sequence_parallel = false;
  /// Seeds dropout and the Sampler.
  std::uint64_t seed = 0;
  /// Passed to at::set_num_threads. 0 leaves the launcher's choice, which varies with the number of ranks.
  int threads = 0;
  c10::Device device = c10::kCPU;
};

/// Ranks arranged in named dimensions. Training uses "pp" (stages), "dp" (replicas), "fsdp" (shards) and "tp" (tensor
/// parallelism), and takes one that is absent as 1. Copies share one mesh. Use it, and all that is made with it, from
/// one thread.
class Mesh {
 public:
  struct Dimension {
    std::string name;
    int size = 1;  ///< One dimension may have -1, for what is left.
  };

  /// Lays out `world` with the last dimension varying fastest. Every rank must call it, with the same arguments.
  /// Throws c10::ValueError, on every rank and with every degree, for a layout that cannot work.
  Mesh(const Group& world, std::vector<Dimension> dimensions, MeshOptions options = {});

  /// Takes this rank's group along each dimension. A group of another backend is wrapped in `ordered`.
  explicit Mesh(const std::vector<std::pair<std::string, Group>>& groups, MeshOptions options = {});

  [[nodiscard]] const std::vector<Dimension>& dimensions() const;
  [[nodiscard]] const MeshOptions& options() const;  ///< With `microbatches` and `blocks` filled in.
  [[nodiscard]] const Group& group(std::string_view dimension) const;
  [[nodiscard]] int size(std::string_view dimension) const { return group(dimension)->getSize(); }
  [[nodiscard]] int rank(std::string_view dimension) const { return group(dimension)->getRank(); }

  /// The reasons for which another layout might give other bits. Empty if there are none.
  [[nodiscard]] const std::vector<std::string>& caveats() const;

 private:
  friend struct runtime::MeshContext;
  std::shared_ptr<runtime::MeshContext> context_;
};

}  // namespace rankwise
