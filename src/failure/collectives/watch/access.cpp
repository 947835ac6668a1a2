#include "failure/collectives/watch/access.hpp"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace rankwise::failure {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kNamespace = "aten::";

// Operators that touch only metadata, although their schemas do not show it.
constexpr std::array kOnMetadata{"_has_same_storage_numel"sv,
                                 "_new_zeros_with_same_feature_meta"sv,
                                 "_assert_tensor_metadata"sv,
                                 "_lazy_clone"sv,
                                 "_resize_output_"sv,
                                 "_unsafe_view"sv,
                                 "is_pinned"sv,
                                 "is_same_size"sv,
                                 "is_set_to"sv,
                                 "dense_dim"sv,
                                 "sparse_dim"sv,
                                 "record_stream"sv,
                                 "resize_"sv,
                                 "resize_as_"sv,
                                 "set_"sv,
                                 "unsafe_split"sv,
                                 "unsafe_split_with_sizes"sv};

// Prefixes of operators that use some elements of their first tensor.
constexpr std::array kOnSomeElements{"index"sv,  "_index"sv,  "_unsafe_index"sv, "embedding"sv, "_embedding_bag"sv,
                                     "gather"sv, "scatter"sv, "masked_"sv,       "take"sv,      "put"sv,
                                     "tril"sv,   "triu"sv,    "trace"sv};

bool is_made_of_others(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

}  // namespace

bool is_aten(const at::RecordFunction& function) { return std::string_view(function.name()).starts_with(kNamespace); }

Access access_of(const at::RecordFunction& function, size_t argument) {
  const std::string_view name = std::string_view(function.name()).substr(kNamespace.size());
  const auto full_name = function.operator_name();
  const auto op = full_name ? c10::Dispatcher::singleton().findSchema(*full_name) : std::nullopt;
  if (!op || argument >= op->schema().arguments().size() || is_made_of_others(*op) ||
      op->hasTag(at::Tag::inplace_view) || std::ranges::count(kOnMetadata, name) > 0) {
    return {};
  }
  const c10::AliasInfo* alias = op->schema().arguments()[argument].alias_info();
  const bool writes = alias != nullptr && alias->isWrite();
  const bool is_view = alias != nullptr && !writes;
  const bool is_pattern = !writes && (name.ends_with("_like") || name.starts_with("new_"));
  if (is_view || is_pattern) {
    return {};
  }
  const auto is_its_prefix = [&](std::string_view prefix) { return name.starts_with(prefix); };
  return {.kind = writes ? Access::Kind::kWrite : Access::Kind::kRead,
          .is_partial =
              argument == 0 && (op->hasTag(at::Tag::view_copy) || std::ranges::any_of(kOnSomeElements, is_its_prefix))};
}

}  // namespace rankwise::failure
