#include "failure/links/trials/trial_list.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::failure::trials {
namespace {

// Up to here links are timed one at a time, so that they do not compete for an adapter.
constexpr int kMostTimedSingly = 8;

constexpr std::array kDTypes{tensor::DType::kF32, tensor::DType::kF64,  tensor::DType::kF16, tensor::DType::kBF16,
                             tensor::DType::kI64, tensor::DType::kI32,  tensor::DType::kI16, tensor::DType::kI8,
                             tensor::DType::kU8,  tensor::DType::kBool, tensor::DType::kC64, tensor::DType::kF8E4M3};

// Leaves out what has no meaning, and so cannot be lacking.
bool is_defined(Reduction reduction, tensor::DType dtype) {
  if (reduction >= Reduction::kAnd) {
    return !tensor::is_floating(dtype) && !tensor::is_complex(dtype);
  }
  if (reduction == Reduction::kAvg) {
    return (tensor::is_floating(dtype) && tensor::size_of(dtype) > 1) || tensor::is_complex(dtype);
  }
  return reduction <= Reduction::kSum || !tensor::is_complex(dtype);
}

std::vector<Case> cases_of(Operation operation, Reduction reduction) {
  const tensor::DType usual = usual_dtype(reduction);
  std::vector<Case> cases{{operation, reduction, usual}};
  const bool in_full = reduction <= Reduction::kSum;
  if (in_full || operation == Operation::kAllReduce) {
    for (const tensor::DType dtype : kDTypes) {
      if (dtype != usual && is_defined(reduction, dtype)) {
        cases.push_back({operation, reduction, dtype});
      }
    }
  }
  if (in_full) {
    for (const Size size : {Size::kEmpty, Size::kTiny, Size::kLarge}) {
      cases.push_back({operation, reduction, usual, size});
    }
    for (const Layout layout : {Layout::kColumns, Layout::kTransposed, Layout::kMixed}) {
      cases.push_back({operation, reduction, usual, Size::kOdd, layout});
    }
  }
  return cases;
}

// Ranks whose numbers have the same sum, modulo the world size, meet in the same round.
std::vector<std::vector<Link>> rounds_of(int world) {
  std::vector<std::vector<Link>> rounds;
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
      rounds.push_back(std::move(up));
      rounds.push_back(std::move(down));
    }
  }
  return rounds;
}

void add_collective(Operation operation, Reduction reduction, int world, std::vector<Trial>& plan) {
  for (const Case& which : cases_of(operation, reduction)) {
    const bool every_root = which.dtype == usual_dtype(reduction) && which.size == Size::kOdd;
    if (!has_root(operation)) {
      plan.push_back({which});
    } else if (every_root && reduction <= Reduction::kSum) {
      for (int root = 0; root < world; ++root) {
        plan.push_back({which, root});
      }
    } else {
      plan.push_back({which, static_cast<int>(plan.size() % world)});
    }
  }
}

}  // namespace

std::vector<Trial> plan_trials(int world) {
  using enum Operation;
  std::vector<Trial> plan;
  const auto rounds = rounds_of(world);
  for (const Case& which : cases_of(kSendRecv, Reduction::kNone)) {
    for (const std::vector<Link>& links : rounds) {
      plan.push_back({which, 0, links});
    }
  }
  for (const std::vector<Link>& links : rounds) {
    if (world > kMostTimedSingly) {
      plan.push_back({{kTiming}, 0, links});
      continue;
    }
    for (const Link& link : links) {
      plan.push_back({{kTiming}, 0, {link}});
    }
  }
  for (const Operation operation :
       {kScatter, kGather, kBroadcast, kAllGather, kAllGatherSingle, kAllToAll, kAllToAllSingle, kAllToAllUneven}) {
    add_collective(operation, Reduction::kNone, world, plan);
  }
  for (const Operation operation : {kReduce, kAllReduce, kReduceScatter, kReduceScatterSingle}) {
    for (int code = static_cast<int>(Reduction::kSum); code <= static_cast<int>(Reduction::kXor); ++code) {
      add_collective(operation, static_cast<Reduction>(code), world, plan);
    }
  }
  for (int late = 0; late < world; ++late) {
    plan.push_back({{kBarrier}, late});
  }
  // A backend is likeliest to die of an unusual tensor, and what has been learnt by then is kept.
  std::ranges::stable_partition(
      plan, [](const Trial& trial) { return trial.layout == Layout::kContiguous && trial.size != Size::kEmpty; });
  return plan;
}

tensor::DType usual_dtype(Reduction reduction) {
  return reduction >= Reduction::kAnd ? tensor::DType::kI32 : tensor::DType::kF32;
}

bool is_plain(const Case& which) {
  return which == Case{which.operation, which.reduction, usual_dtype(which.reduction)};
}

bool has_root(Operation operation) { return operation >= Operation::kScatter && operation <= Operation::kReduce; }

const char* to_string(Operation operation) {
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

const char* to_string(Size size) {
  constexpr std::array kNames{"odd size", "empty", "one element", "large"};
  return kNames.at(static_cast<size_t>(size));
}

const char* to_string(Layout layout) {
  constexpr std::array kNames{"contiguous", "column slices", "transposed", "mixed strides"};
  return kNames.at(static_cast<size_t>(layout));
}

std::string describe(const Trial& trial, int rank) {
  std::string text = to_string(trial.operation);
  if (trial.reduction != Reduction::kNone) {
    text += fmt::format(" ({})", to_string(trial.reduction));
  }
  if (trial.operation < Operation::kBarrier) {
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

}  // namespace rankwise::failure::trials
