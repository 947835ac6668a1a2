#include "check/judge/inconclusive_reasons.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

namespace rankwise::check {
namespace {

// The first call with a trait that began before `target` was computed, in the same round.
template <typename Trait>
const CallEvent* call_before(const Target& target, const Trait& trait) {
  for (const CallEvent& call : target.log->calls) {
    // Calls are numbered as they begin, and logged as they return.
    const bool is_earlier = target.call == nullptr || call.id <= target.call->id || &call <= target.call;
    if (call.round == target.round && is_earlier && std::invoke(trait, call)) {
      return &call;
    }
  }
  return nullptr;
}

std::optional<std::string> excuse_random_data(const Run& run) {
  if (!run.fact("draws_data") || !run.seeds_differ()) {
    return std::nullopt;
  }
  return "each rank draws random data from a seed of its own, so no one process sees the same; draw for the global "
         "batch from a generator that is seeded alike on every rank, and give each rank its part";
}

std::string describe_module(const CallEvent& call) {
  return call.name.empty() ? call.type : fmt::format("{} ({})", call.name, call.type);
}

}  // namespace

std::optional<std::string> excuse_samples(const Comparison& comparison, const SampleGap& gap) {
  const std::int64_t seen = gap.expected - gap.unseen + gap.foreign;
  if (seen > gap.expected) {
    return fmt::format(
        "at step {} the ranks see {} samples between them and the reference sees {}, and their batches cannot be "
        "joined; read them from a DataLoader, or make one global batch that does not depend on the world size and "
        "give each rank its part",
        comparison.step_of(gap.round), seen, gap.expected);
  }
  return gap.foreign > 0 ? excuse_random_data(*comparison.actual) : std::nullopt;
}

std::optional<std::string> excuse_target(const Comparison& comparison, const Target& target, const Round& round) {
  if (target.phase == report::Phase::kInput && !comparison.layout.paired) {
    return excuse_random_data(*comparison.actual);
  }
  if (target.phase != report::Phase::kForward && target.phase != report::Phase::kBackward) {
    return std::nullopt;
  }
  if (const CallEvent* call = call_before(target, &CallEvent::batch_statistics);
      call != nullptr && comparison.batch_is_split) {
    return fmt::format(
        "{} normalises by the statistics of each rank's own batch, so the ranks compute something else than one "
        "process does; use SyncBatchNorm (torch.nn.SyncBatchNorm.convert_sync_batchnorm) or GroupNorm, or put the "
        "BatchNorm layers in eval mode for the check",
        describe_module(*call));
  }
  // A call whose output is right has drawn what the reference drew.
  const auto draws_otherwise = [&](const CallEvent& call) {
    return call.random && std::ranges::none_of(round, [&](const Judged* judged) {
             return judged->target->call == &call && judged->target->phase == report::Phase::kForward &&
                    (!judged->is_wrong() || judged->is_partial);
           });
  };
  if (const CallEvent* call = call_before(target, draws_otherwise); call != nullptr && !comparison.layout.paired) {
    return fmt::format(
        "{} draws random numbers in its forward pass, and they depend on how the work is split; switch that off for "
        "the check (leave out --keep-dropout if it is dropout), or draw them for the global batch and pass them in",
        describe_module(*call));
  }
  return std::nullopt;
}

}  // namespace rankwise::check
