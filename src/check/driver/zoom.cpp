// From the first wrong tensor to the operator.

#include <fmt/format.h>

#include <algorithm>

#include "check/driver/stages.hpp"
#include "check/trace/facts.hpp"
#include "operators/command.hpp"
#include "operators/first_difference.hpp"
#include "report/describe.hpp"

namespace rankwise::check {
namespace {

using operators::ProcessLog;

// The other causes have been shown by the rules, the collectives or further runs, and no kernel gives them.
bool may_be_a_kernel(const report::Finding& finding) {
  constexpr std::array kCauses{Cause::kNonFinite, Cause::kReplicas, Cause::kPrecision,     Cause::kScale,
                               Cause::kOffset,    Cause::kZeros,    Cause::kTranspose,     Cause::kPermutation,
                               Cause::kShard,     Cause::kValues,   Cause::kNondeterminism};
  return finding.step && finding.phase >= Phase::kForward && finding.phase <= Phase::kUpdate &&
         std::ranges::count(kCauses, finding.cause) > 0;
}

struct Zoomed {
  Side side;
  std::filesystem::path folder;
  std::vector<ProcessLog> logs;
  std::vector<operators::Fault> faults;
};

// A run that fails may still have logged its faulty operator.
Zoomed record_operators(CheckRuns& runs, Side side, const report::Finding& first) {
  RecordSettings settings = runs.settings;
  settings.steps = std::min(settings.steps, *first.step + 1);
  settings.to_end = settings.looks_ahead = false;
  settings.zoomed_step = first.step;
  const std::string name = fmt::format("{}-operators", name_of(side));
  side == Side::kActual ? runs.try_actual(name, settings) : runs.try_reference(name, settings);
  Zoomed zoomed{side, runs.workspace.path() / name, {}, {}};
  zoomed.logs = operators::read_logs(zoomed.folder / kOperatorsFolder);
  zoomed.faults = operators::merge_faults(zoomed.logs);
  return zoomed;
}

// The module of the first wrong output, or that which holds the first wrong parameter.
std::string module_of(const TensorPair& pair) {
  const size_t dot = pair.name.rfind('.');
  return pair.call != nullptr ? pair.call->name : pair.name.substr(0, dot == std::string::npos ? 0 : dot);
}

// Whether the forward pass is known to have left the module `earlier` before it entered `later`.
bool comes_before(const std::vector<ProcessLog>& logs, const std::string& earlier, const std::string& later) {
  return std::ranges::any_of(logs, [&](const ProcessLog& log) {
    const auto is_in = [](const std::string& module) {
      return [&module](const operators::TracedResult& result) { return operators::is_within(result.module, module); };
    };
    const auto entry = std::ranges::find_if(log.results, is_in(later));
    return entry != log.results.end() && std::any_of(log.results.begin(), entry, is_in(earlier)) &&
           std::none_of(entry, log.results.end(),
                        [&](const auto& result) { return result.pass == entry->pass && is_in(earlier)(result); });
  });
}

// Both runs may have one faulty kernel, and differ for another reason. It then counts only in the wrong module itself,
// and only if its error is not far below that of the tensor.
bool explains(const operators::Fault& fault, const std::vector<ProcessLog>& logs, const report::Finding& first,
              const std::string& module, bool is_in_both) {
  const report::Finding& found = fault.finding;
  if (fault.is_warning) {
    return first.cause == Cause::kNondeterminism;
  }
  // Later operators may magnify a small error, but not into one factor for a whole tensor.
  constexpr double kLeastShareOfScale = 0.1;
  if (first.cause == Cause::kScale &&
      found.error.value_or(1) < kLeastShareOfScale * std::min(first.error.value_or(0), 1.0)) {
    return false;
  }
  const Phase phase = first.phase == Phase::kLoss ? Phase::kForward : *first.phase;
  const bool is_in_module =
      found.phase == phase && (phase == Phase::kUpdate || operators::is_within(found.name, module));
  const bool is_later =
      found.phase == phase && first.phase != Phase::kLoss && phase != Phase::kUpdate &&
      (phase == Phase::kForward ? comes_before(logs, module, found.name) : comes_before(logs, found.name, module));
  constexpr double kMostGrowth = 30;
  const bool is_large =
      phase != Phase::kForward || found.error.value_or(1) * kMostGrowth >= std::min(first.error.value_or(0), 1.0);
  return is_in_both ? is_in_module && is_large
                    : found.step && (found.step < first.step || (found.phase <= phase && !is_later));
}

std::string describe_error(const operators::Fault& fault) {
  const std::optional<double>& error = fault.finding.error;
  return error ? fmt::format("off by {} of its norm", report::describe_number(*error)) : "wrong";
}

std::string describe_nearer(const operators::Fault& fault, Side side, const operators::Fault* other,
                            bool has_other_run) {
  const char* own = side == Side::kActual ? "the ranks" : "the reference";
  const char* others = side == Side::kActual ? "the reference" : "the ranks";
  const std::string lead = fmt::format("on {} its result is {}", own, describe_error(fault));
  if (other != nullptr) {
    return fmt::format("{}, and on {} {}", lead, others, describe_error(*other));
  }
  return has_other_run ? fmt::format("{}; on {} it is right, so that run is nearer the truth", lead, others) : lead;
}

void blame_kernel(const operators::Fault& fault, Side side, std::string nearer, report::Report& report) {
  const report::Finding& found = fault.finding;
  if (!fault.is_warning) {
    replace_cause(report, found.cause, found.summary.c_str(), "effect");
  }
  report::Finding& first = report.findings.front();
  remove_advice(first);
  first.run = name_of(side);
  first.operator_name = found.operator_name;
  first.source = found.source;
  first.ranks = side == Side::kActual && !found.ranks.empty()
                    ? found.ranks
                    : (side == Side::kActual ? first.ranks : std::vector<int>{});
  if (!found.name.empty() && found.name != first.name) {
    first.details.push_back({"in", fmt::format("the {} pass of {}", report::to_string(*found.phase), found.name)});
  }
  std::ranges::copy_if(found.details, std::back_inserter(first.details),
                       [](const report::Detail& detail) { return detail.label != "size" && detail.label != "where"; });
  if (!fault.is_warning) {
    first.details.push_back({"float64", std::move(nearer)});
  }
}

// Returns whether a faulty kernel is the cause. Any other becomes a warning.
bool report_kernels(CheckRuns& runs, std::array<Zoomed, 2>& sides, const std::string& module, report::Report& report) {
  bool has_cause = false;
  std::set<std::string> named;
  for (Zoomed& zoomed : sides) {
    const Zoomed& other = sides[zoomed.side == Side::kActual ? 1 : 0];
    for (operators::Fault& fault : zoomed.faults) {
      const auto same = std::ranges::find_if(other.faults, [&](const operators::Fault& each) {
        return each.finding.operator_name == fault.finding.operator_name && each.is_warning == fault.is_warning;
      });
      const bool is_in_both = same != other.faults.end();
      if (!has_cause && explains(fault, zoomed.logs, report.findings.front(), module, is_in_both)) {
        has_cause = true;
        operators::keep_reproducer(fault, runs.workspace, "reproducer");
        blame_kernel(fault, zoomed.side,
                     describe_nearer(fault, zoomed.side, is_in_both ? &*same : nullptr, !other.logs.empty()), report);
      } else if (!fault.is_warning && !named.contains(fault.finding.operator_name)) {
        report.warnings.push_back(fault.finding);
        report.warnings.back().run = name_of(zoomed.side);
      }
      named.insert(fault.finding.operator_name);
    }
  }
  return has_cause;
}

void name_first_difference(const std::array<Zoomed, 2>& sides, const std::string& module, report::Finding& first) {
  // The sums of a result that is as wrong as the module's output then seldom agree by chance.
  constexpr double kShareOfError = 1.0 / 30;
  constexpr double kOverNoise = 4;
  const double tolerance = std::min(first.error.value_or(1), 0.1) * kShareOfError;
  if (first.phase != Phase::kForward || first.cause == Cause::kNondeterminism ||
      tolerance < kOverNoise * first.noise.value_or(0)) {
    return;
  }
  if (const auto found = operators::first_difference(sides[1].logs, sides[0].logs, module, tolerance)) {
    first.operator_name = found->name;
    first.source = found->source;
    first.details.push_back({"float64",
                             "the kernels of both runs are right; this is the first operator whose result differs, so "
                             "look at what it is given"});
  }
}

}  // namespace

void zoom_in(CheckRuns& runs, Judgement& judgement) {
  report::Report& report = judgement.report;
  if (!is_mismatch(report) || judgement.first() == nullptr || !may_be_a_kernel(report.findings.front()) ||
      !fact_of(runs.actual, facts::kSeed) || is_caused_by_collectives(runs, judgement)) {
    return;
  }
  const std::string module = module_of(*judgement.first());
  std::array sides{record_operators(runs, Side::kActual, report.findings.front()),
                   record_operators(runs, Side::kReference, report.findings.front())};
  if (!report_kernels(runs, sides, module, report) && sides[0].faults.empty() && sides[1].faults.empty()) {
    name_first_difference(sides, module, report.findings.front());
  }
  std::ranges::for_each(sides, [](const Zoomed& zoomed) { process::remove_tree(zoomed.folder); });
}

}  // namespace rankwise::check
