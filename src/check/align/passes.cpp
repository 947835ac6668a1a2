#include "check/align/passes.hpp"

#include <set>

namespace rankwise::check {
namespace {

void add_passes(const Run& run, const RankLog& log, const CallFilter& is_left_out, std::vector<Pass>& passes) {
  std::map<int, std::vector<RecordedTensor>> inputs;
  std::map<int, std::vector<RecordedTensor>> outputs;
  std::set<ModulePath> with_parameters;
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
  std::map<int, ModulePath> last_inside;
  std::map<ModulePath, int> ordinals;
  for (const CallEvent& event : log.calls) {
    if (is_left_out(log, event)) {
      continue;
    }
    const ModulePath path{event.model, event.name};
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

}  // namespace rankwise::check
