#include "check/judge/passes.hpp"

#include <algorithm>
#include <set>

namespace rankwise::check {
namespace {

void add_passes(const Run& run, const RankLog& log, const CallFilter& is_left_out, std::vector<Pass>& passes) {
  std::map<int, std::vector<Source>> inputs;
  std::map<int, std::vector<Source>> outputs;
  std::set<Path> with_parameters;
  for (const TensorEvent& event : log.tensors) {
    if (event.role == Role::kInput || event.role == Role::kOutput) {
      (event.role == Role::kInput ? inputs : outputs)[event.call].push_back({&run, &log, &event});
    } else if (event.role == Role::kInitial) {
      with_parameters.insert(parent_of({event.model, event.name}));
      for (const std::string& alias : event.aliases) {
        with_parameters.insert(parent_of({event.model, alias}));
      }
    }
  }
  std::map<int, Pass> open;
  std::map<int, Path> last_inside;
  std::map<Path, int> ordinals;
  for (const CallEvent& event : log.calls) {
    if (is_left_out(log, event)) {
      continue;
    }
    const Path path{event.model, event.name};
    Pass& pass = open[event.pass];
    pass.by_path[path].push_back(pass.calls.size());
    ModuleCall& call = pass.calls.emplace_back(ModuleCall{.event = &event, .outputs = std::move(outputs[event.id])});
    if (const auto found = last_inside.find(event.id); found != last_inside.end()) {
      call.last_inside = found->second;
    }
    if (call.last_inside || with_parameters.contains(path)) {
      last_inside[event.parent] = call.last_inside.value_or(path);
    }
    if (event.id == event.pass) {
      pass.log = &log;
      pass.inputs = std::move(inputs[event.id]);
      pass.ordinal = ordinals[path]++;
      passes.push_back(std::move(pass));
      open.erase(event.pass);
    }
  }
}

}  // namespace

std::vector<Pass> passes_of(const Run& run, const CallFilter& is_left_out) {
  std::vector<Pass> passes;
  for (const RankLog& log : run.ranks) {
    add_passes(run, log, is_left_out, passes);
  }
  return passes;
}

std::optional<SampleMatch> SampleFinder::find_along(const Source& actual, std::vector<Candidate> candidates,
                                                    size_t dim) {
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return !agree_beside(actual.event->shape, candidate.source.event->shape, dim);
  });
  if (candidates.empty()) {
    return std::nullopt;
  }
  SliceHashes theirs;
  for (const Candidate& candidate : candidates) {
    std::ranges::copy(hashes(candidate.source, dim), std::back_inserter(theirs));
  }
  const SliceHashes& mine = hashes(actual, dim);
  IndexMap map = match_exactly(mine, theirs);
  if (count_mapped(map) < std::ssize(map)) {
    std::vector<tensor::Tensor> tensors;
    tensors.reserve(candidates.size());
    for (const Candidate& candidate : candidates) {
      tensors.push_back(candidate.source.open());
    }
    match_nearly(actual.open(), {tensors.begin(), tensors.end()}, dim, map);
  }

  SampleMatch match{.dim = dim};
  for (size_t i = 0; i < map.size(); ++i) {
    (map[i] == kNowhere ? match.foreign : match.found).push_back(map[i] == kNowhere ? mine[i] : theirs[map[i]]);
  }
  std::int64_t begin = 0;
  for (const Candidate& candidate : candidates) {
    Share share{.pass = candidate.pass, .samples = map, .expected_samples = candidate.source.event->shape[dim]};
    for (std::int64_t& index : share.samples) {
      index = index >= begin && index < begin + share.expected_samples ? index - begin : kNowhere;
    }
    begin += share.expected_samples;
    if (count_mapped(share.samples) > 0) {
      match.shares.push_back(std::move(share));
    }
  }
  return match;
}

std::optional<SampleMatch> SampleFinder::find(const Source& actual, const std::vector<Candidate>& candidates) {
  const tensor::Shape& shape = actual.event->shape;
  if (shape.empty() || tensor::numel_of(shape) == 0) {
    return std::nullopt;
  }
  for (const Candidate& candidate : candidates) {
    if (candidate.source.event->hash == actual.event->hash) {
      return SampleMatch{.shares = {{.pass = candidate.pass}}, .found = hashes(actual, 0)};
    }
  }
  std::optional<SampleMatch> best;
  for (size_t dim = 0; dim < shape.size() && !(best && best->foreign.empty()); ++dim) {
    auto match = find_along(actual, candidates, dim);
    // Beyond the first dimension, a few equal slices are more likely padding than samples.
    if (match && (!best || (best->found.empty() && match->found.size() > match->foreign.size()))) {
      best = std::move(match);
    }
  }
  return best;
}

}  // namespace rankwise::check
