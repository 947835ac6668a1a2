#pragma once

#include "runtime/wrapper/wrapper.hpp"

// Gathers, saves and loads whole tensors, at any layout.
namespace rankwise::runtime {

/// A whole tensor that is gathered only on demand, to bound memory. All ranks must call `make`.
struct StateEntry {
  std::string name;
  Sizes shape;
  at::ScalarType dtype;
  bool is_cpu;
  std::function<at::Tensor()> make;
};

StateEntry entry_of(std::string name, const at::Tensor& tensor);
StateEntry entry_of(std::string name, const std::shared_ptr<Parameter>& parameter, Parameter::Locals locals,
                    const MeshContext& mesh);

/// Appends, on every rank, the entries that `list` gives on the rank `owner` along "pp".
void add_from_stage(std::vector<StateEntry>& entries, int owner, const MeshContext& mesh,
                    const std::function<std::vector<StateEntry>()>& list);

/// The parameters, and then the buffers.
std::vector<StateEntry> entries_of(const Wrapper& model);

/// The mesh's first rank writes. If it fails, all ranks throw.
void write_entries(const std::filesystem::path& file, const std::vector<StateEntry>& entries, const MeshContext& mesh);

/// Throws c10::ValueError if the tensor is missing or has another shape.
const at::Tensor& find_weight(const Weights& weights, const std::string& name, at::IntArrayRef shape);

/// Throws c10::ValueError unless the weights fit the model. Returns the function that copies them in.
std::function<void()> prepare_to_load(const Weights& weights, const Wrapper& model);

}  // namespace rankwise::runtime
