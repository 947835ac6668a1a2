#pragma once

#include "runtime/trainer/wrapper.hpp"

namespace rankwise::parallel {

/// A whole tensor that is made only when its turn comes. All ranks call `make`.
struct Entry {
  std::string name;
  Sizes shape;
  at::ScalarType dtype;
  bool is_cpu;
  std::function<at::Tensor()> make;
};

Entry entry_of(std::string name, const at::Tensor& tensor);
Entry entry_of(std::string name, const std::shared_ptr<Parameter>& parameter, Parameter::Locals locals,
               const Context& mesh);

/// Appends, on every rank, the entries that `list` gives on the rank `owner` along "pp".
void add_from_stage(std::vector<Entry>& entries, int owner, const Context& mesh,
                    const std::function<std::vector<Entry>()>& list);

/// The parameters, and then the buffers.
std::vector<Entry> entries_of(const Wrapper& model);

/// The mesh's first rank writes. If it fails, all ranks throw.
void write_entries(const std::filesystem::path& file, const std::vector<Entry>& entries, const Context& mesh);

/// Throws c10::ValueError if it is missing or has another shape.
const at::Tensor& find_weight(const Weights& weights, const std::string& name, at::IntArrayRef shape);

/// Throws c10::ValueError unless the weights fit the model. Returns the function that copies them in.
std::function<void()> prepare_to_load(const Weights& weights, const Wrapper& model);

}  // namespace rankwise::parallel
