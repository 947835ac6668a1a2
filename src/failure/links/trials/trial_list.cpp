#include "failure/links/trials/trial_list.hpp"

#include <fmt/format.h>

namespace rankwise::failure {
namespace {

// Up to this world size, links are timed one at a time, so that they do not compete for an adapter.
constexpr int kMostTimedSingly = 8;

/// The dtype in which a reduction, or an operation without one, is tried at every size and layout.
tensor::DType usual_dtype(Reduction reduction) {
  return reduction >= Reduction::kAnd ? tensor::DType::kI32 : tensor::DType::kF32;
}

bool has_root(TrialOperation operation) {
  return operation >= TrialOperation::kScatter && operation <= TrialOperation::kReduce;
}

// Combinations with no meaning, such as a bitwise AND of floats, are not tried, so they are never reported as lacking.
bool is_defined(Reduction reduction, tensor::DType dtype) {
  if (reduction >= Reduction::kAnd) {
    return !tensor::is_floating(dtype) && !tensor::is_complex(dtype);
  }
  if (reduction == Reduction::kAvg) {
    return (tensor::is_floating(dtype) && tensor::size_of(dtype) > 1) || tensor::is_complex(dtype);
  }
  return reduction <= Reduction::kSum || !tensor::is_complex(dtype);
}

std::vector<TrialCase> cases_of(TrialOperation operation, Reduction reduction) {
  const tensor::DType usual = usual_dtype(reduction);
  std::vector<TrialCase> cases{{operation, reduction, usual}};
  const bool in_full = reduction <= Reduction::kSum;
  if (in_full || operation == TrialOperation::kAllReduce) {
    using enum tensor::DType;
    for (const tensor::DType dtype : {kF32, kF64, kF16, kBF16, kI64, kI32, kI16, kI8, kU8, kBool, kC64, kF8E4M3}) {
      if (dtype != usual && is_defined(reduction, dtype)) {
        cases.push_back({operation, reduction, dtype});
      }
    }
  }
  if (in_full) {
    for (const TrialSize size : {TrialSize::kEmpty, TrialSize::kTiny, TrialSize::kLarge}) {
      cases.push_back({operation, reduction, usual, size});
    }
    for (const TrialLayout layout : {TrialLayout::kColumns, TrialLayout::kTransposed, TrialLayout::kMixed}) {
      cases.push_back({operation, reduction, usual, TrialSize::kOdd, layout});
    }
  }
  return cases;
}

// Covers all links with sets that share no rank. Pairs whose ranks have the same sum, modulo `world`, are in one set.
std::vector<std::vector<Link>> disjoint_link_sets(int world) {
  std::vector<std::vector<Link>> link_sets;
  for (int sum = 0; sum < world; ++sum) {
    std::vector<Link> up;
    std::vector<Link> down;
    for (int low = 0; low < world; ++low) {
      if (const int high = (sum - low + world) % world; low < high) {
        up.push_back({low, high});
        down.push_back({high, low});
      }
    }
    if (!up.empty()) {
      link_sets.push_back(std::move(up));
      link_sets.push_back(std::move(down));
    }
  }
  return link_sets;
}

void add_collective(TrialOperation operation, Reduction reduction, int world, std::vector<Trial>& trial_list) {
  for (const TrialCase& which : cases_of(operation, reduction)) {
    const bool every_root = which.dtype == usual_dtype(reduction) && which.size == TrialSize::kOdd;
    if (!has_root(operation)) {
      trial_list.push_back({which});
    } else if (every_root && reduction <= Reduction::kSum) {
      for (int root = 0; root < world; ++root) {
        trial_list.push_back({which, root});
      }
    } else {
      trial_list.push_back({which, static_cast<int>(trial_list.size() % world)});
    }
  }
}

}  // namespace

std::vector<Trial> list_trials(int world) {
  using enum TrialOperation;
  std::vector<Trial> trial_list;
  const auto link_sets = disjoint_link_sets(world);
  for (const TrialCase& which : cases_of(kSendRecv, Reduction::kNone)) {
    for (const std::vector<Link>& links : link_sets) {
      trial_list.push_back({which, 0, links});
    }
  }
  for (const std::vector<Link>& links : link_sets) {
    if (world > kMostTimedSingly) {
      trial_list.push_back({{kTiming}, 0, links});
      continue;
    }
    for (const Link& link : links) {
      trial_list.push_back({{kTiming}, 0, {link}});
    }
  }
  for (const TrialOperation operation :
       {kScatter, kGather, kBroadcast, kAllGather, kAllGatherSingle, kAllToAll, kAllToAllSingle, kAllToAllUneven}) {
    add_collective(operation, Reduction::kNone, world, trial_list);
  }
  for (const TrialOperation operation : {kReduce, kAllReduce, kReduceScatter, kReduceScatterSingle}) {
    for (int code = static_cast<int>(Reduction::kSum); code <= static_cast<int>(Reduction::kXor); ++code) {
      add_collective(operation, static_cast<Reduction>(code), world, trial_list);
    }
  }
  for (int late = 0; late < world; ++late) {
    trial_list.push_back({{kBarrier}, late});
  }
  // Unusual tensors come last: they are likeliest to crash a backend, and the results up to then are kept.
  std::ranges::stable_partition(trial_list, [](const Trial& trial) {
    return trial.layout == TrialLayout::kContiguous && trial.size != TrialSize::kEmpty;
  });
  return trial_list;
}

bool is_basic_case(const TrialCase& which) {
  return which == TrialCase{which.operation, which.reduction, usual_dtype(which.reduction)};
}

const char* to_string(TrialOperation operation) {
  constexpr std::array kNames{"send/recv",
                              "scatter",
                              "gather",
                              "broadcast",
                              "reduce",
                              "all_reduce",
                              "all_gather",
                              "all_gather_into_tensor",
                              "reduce_scatter",
                              "reduce_scatter_tensor",
                              "all_to_all",
                              "all_to_all_single",
                              "all_to_all_single (uneven)",
                              "barrier",
                              "timed send/recv"};
  return kNames.at(static_cast<size_t>(operation));
}

const char* to_string(Reduction reduction) {
  constexpr std::array kNames{"", "sum", "avg", "product", "min", "max", "band", "bor", "bxor"};
  return kNames.at(static_cast<size_t>(reduction));
}

const char* to_string(TrialSize size) {
  constexpr std::array kNames{"odd size", "empty", "one element", "large"};
  return kNames.at(static_cast<size_t>(size));
}

const char* to_string(TrialLayout layout) {
  constexpr std::array kNames{"contiguous", "column slices", "transposed", "mixed strides"};
  return kNames.at(static_cast<size_t>(layout));
}

std::string describe_trial(const Trial& trial, int rank) {
  std::string text = to_string(trial.operation);
  if (trial.reduction != Reduction::kNone) {
    text += fmt::format(" ({})", to_string(trial.reduction));
  }
  if (trial.operation < TrialOperation::kBarrier) {
    text += fmt::format(" of {}, {}, {}", tensor::name_of(trial.dtype), to_string(trial.size), to_string(trial.layout));
  }
  if (has_root(trial.operation)) {
    text += fmt::format(", root {}", trial.root);
  }
  for (const auto& [sender, receiver] : trial.links) {
    if (sender == rank || receiver == rank) {
      text += fmt::format(", rank {} to rank {}", sender, receiver);
    }
  }
  return text;
}

}  // namespace rankwise::failure
