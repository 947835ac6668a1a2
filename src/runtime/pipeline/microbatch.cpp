#include "rankwise/microbatch.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace rankwise {
namespace {

using Dim = ChunkSpec::Dim;

struct Slot {
  std::string label;
  Dim dim;
  std::function<at::Tensor&(Arguments&)> in;
};

std::vector<Slot> slots_of(const Arguments& arguments, const ChunkSpec& spec, const char* operation) {
  TORCH_CHECK_VALUE(spec.positional.size() <= arguments.positional.size(), operation, ": the specification has ",
                    spec.positional.size(), " positional entries for ", arguments.positional.size(), " arguments");
  for (const auto& [name, dim] : spec.named) {
    TORCH_CHECK_VALUE(arguments.named.contains(name), operation, ": the specification has an entry for \"", name,
                      "\", which is no argument");
  }
  std::vector<Slot> slots;
  const auto add = [&](std::string label, const at::Tensor& tensor, Dim dim, decltype(Slot::in) in) {
    dim = tensor.defined() ? dim : ChunkSpec::kReplicate;
    TORCH_CHECK_VALUE(!dim || (*dim >= -tensor.dim() && *dim < tensor.dim()), operation, ": ", label, " has shape ",
                      tensor.sizes(), ", so no dimension ", *dim, "; name another, or ChunkSpec::kReplicate");
    slots.push_back({std::move(label), dim, std::move(in)});
  };
  for (size_t i = 0; i < arguments.positional.size(); ++i) {
    add(fmt::format("argument {}", i), arguments.positional[i],
        i < spec.positional.size() ? spec.positional[i] : Dim(0),
        [i](Arguments& each) -> at::Tensor& { return each.positional[i]; });
  }
  for (const auto& named : arguments.named) {
    const std::string& name = named.first;
    add(fmt::format("argument \"{}\"", name), named.second, spec.named.contains(name) ? spec.named.at(name) : Dim(0),
        [name](Arguments& each) -> at::Tensor& { return each.named[name]; });
  }
  return slots;
}

std::string outline_of(const Arguments& arguments) {
  const auto names = c10::fmap(arguments.named, [](const auto& each) { return each.first; });
  return fmt::format("{} positional arguments and the named ones {}", arguments.positional.size(), names);
}

bool are_equal(const at::Tensor& one, const at::Tensor& other) {
  if (!one.defined() || !other.defined() || one.is_same(other)) {
    return one.defined() == other.defined();
  }
  return one.sizes() == other.sizes() && one.dtype() == other.dtype() && at::allclose(one, other, 0, 0, true);
}

}  // namespace

std::vector<Arguments> split_microbatches(const Arguments& batch, std::int64_t count, const ChunkSpec& spec) {
  constexpr const char* kOperation = "split_microbatches";
  constexpr std::int64_t kMost = 1 << 20;
  TORCH_CHECK_VALUE(count > 0 && count <= kMost, kOperation, ": expected from 1 to ", kMost, " microbatches, got ",
                    count);
  const std::vector<Slot> slots = slots_of(batch, spec, kOperation);
  Arguments whole = batch;
  const auto size_of = [&](const Slot& slot) { return slot.in(whole).size(*slot.dim); };
  const auto first = std::ranges::find_if(slots, [](const Slot& slot) { return slot.dim.has_value(); });
  for (const Slot& slot : slots) {
    TORCH_CHECK_VALUE(!slot.dim || size_of(slot) >= count, kOperation, ": ", slot.label, " has size ", size_of(slot),
                      " in dimension ", *slot.dim, ", which cannot make ", count, " microbatches");
    // Uneven cuts of different sizes would separate a sample from its target.
    TORCH_CHECK_VALUE(
        !slot.dim || size_of(slot) == size_of(*first) || (size_of(slot) % count == 0 && size_of(*first) % count == 0),
        kOperation, ": ", first->label, " has size ", size_of(*first), " and ", slot.label, " has ", size_of(slot),
        ", so ", count, " microbatches would cut them at other samples");
  }
  std::vector<Arguments> microbatches(count, batch);
  for (const Slot& slot : slots) {
    if (slot.dim) {
      for (size_t i = 0; at::Tensor& chunk : slot.in(whole).tensor_split(count, *slot.dim)) {
        slot.in(microbatches[i++]) = std::move(chunk);
      }
    }
  }
  return microbatches;
}

Arguments merge_microbatches(const std::vector<Arguments>& microbatches, const ChunkSpec& spec) {
  constexpr const char* kOperation = "merge_microbatches";
  TORCH_CHECK_VALUE(!microbatches.empty(), kOperation, ": there are no microbatches");
  std::vector<Arguments> parts = microbatches;
  Arguments whole = parts.front();
  for (size_t i = 0; i < parts.size(); ++i) {
    TORCH_CHECK_VALUE(outline_of(parts[i]) == outline_of(whole), kOperation, ": microbatch 0 has ", outline_of(whole),
                      ", and microbatch ", i, " has ", outline_of(parts[i]));
  }
  for (const Slot& slot : slots_of(whole, spec, kOperation)) {
    std::vector<at::Tensor> chunks;
    for (Arguments& part : parts) {
      const at::Tensor& chunk = chunks.emplace_back(slot.in(part));
      const at::Tensor& first = chunks.front();
      const auto fits = [&] {
        const std::int64_t dim = *slot.dim;
        return chunk.defined() && chunk.dim() == first.dim() && chunk.dtype() == first.dtype() &&
               chunk.narrow(dim, 0, 0).sizes() == first.narrow(dim, 0, 0).sizes();
      };
      TORCH_CHECK_VALUE(slot.dim ? fits() : are_equal(chunk, first), kOperation, ": ", slot.label, " of microbatch ",
                        chunks.size() - 1,
                        slot.dim ? " has another dtype or shape than microbatch 0's" : " is no copy of microbatch 0's");
    }
    slot.in(whole) = slot.dim ? at::cat(chunks, *slot.dim) : chunks.front();
  }
  return whole;
}

}  // namespace rankwise
