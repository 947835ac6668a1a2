#include "operators/judge/explanation.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <sstream>

#include "base/describe_count.hpp"
#include "operators/judge/elements.hpp"
#include "operators/judge/reproducer.hpp"
#include "report/describe.hpp"
#include "tensor/aten/dtype.hpp"
#include "tensor/diagnose/diagnosis.hpp"
#include "tensor/strided.hpp"

namespace rankwise::operators {
namespace {

using Kind = Evidence::Kind;

std::string describe_operand(const Operand& operand) {
  const at::Tensor& values = operand.values;
  std::string text = fmt::format("{}: {} {}", operand.name, c10::getDtypeNames(values.scalar_type()).first,
                                 report::describe_shape(values.sizes().vec()));
  text += values.dim() > 0 ? ", strides " + report::describe_shape(values.strides().vec()) : "";
  return text + (values.storage_offset() > 0 ? ", not at the start of its storage" : "");
}

std::string name_of(const Call& call, const Output& output) {
  if (output.operand >= 0) {
    return call.operands[output.operand].name;
  }
  const std::string& declared = call.op.schema().returns().at(output.position).name();
  const bool is_alone = call.op.schema().returns().size() == 1;
  return is_alone ? (output.item < 0 ? "the result" : fmt::format("result[{}]", output.item))
                  : fmt::format("result[{}]{}", output.position, declared.empty() ? "" : ", " + declared + ",");
}

// What assert_close would say, with the elements that are within their limit counted as equal.
tensor::Diagnosis diagnose(const WrongOutput& values, bool keeps_all) {
  at::Tensor actual = real_numbers(values.actual);
  const std::span<const double> expected = numbers_of(values.expected);
  for (size_t i = 0; !keeps_all && i < expected.size(); ++i) {
    double& value = numbers_of(actual)[i];
    const double limit = std::min(values.limits.worst, values.limits.root_mean_square);
    value = error_over_rounding(value, expected[i], numbers_of(values.rounding)[i]) <= limit ? expected[i] : value;
  }
  // In the output's own dtype, so that a loss of precision is recognised and sizes are in its rounding units.
  const at::ScalarType type = c10::toRealValueType(values.output.tensor.scalar_type());
  const at::Tensor first = actual.to(type);
  const at::Tensor second = values.expected.to(type);
  const auto source = [&](const at::Tensor& each) {
    return tensor::StridedSource(
        {tensor::dtype_of(type).value(), each.sizes().vec(), static_cast<const std::byte*>(each.const_data_ptr())});
  };
  return tensor::diagnose(source(first), source(second), {.equal_nan = true, .integer_arithmetic = std::nullopt});
}

void add_diagnosis(const Call& call, const Evidence& evidence, report::Finding& finding) {
  const WrongOutput& values = evidence.values;
  if (values.actual.sizes() != values.expected.sizes()) {
    finding.details.push_back(
        {"shape", fmt::format("{} has the shape {}, and should have {}", name_of(call, values.output),
                              report::describe_shape(values.actual.sizes().vec()),
                              report::describe_shape(values.expected.sizes().vec()))});
    return;
  }
  const tensor::Diagnosis whole = diagnose(values, /*keeps_all=*/true);
  finding.error = whole.error;
  if (evidence.kind == Kind::kUnrepeatable) {
    finding.details.push_back(
        {"size", fmt::format("two runs differ in {} of {} elements, by {} of the tensor's norm", whole.mismatch.wrong,
                             whole.mismatch.count, report::describe_number(whole.error.value_or(0)))});
    return;
  }
  // If most elements are wrong, those that happen to be near enough would only blur the pattern.
  const tensor::Diagnosis part = diagnose(values, /*keeps_all=*/false);
  const tensor::Diagnosis& shown =
      evidence.kind == Kind::kWrong && 2 * part.mismatch.wrong > part.mismatch.count ? whole : part;
  if (evidence.kind == Kind::kDamage) {
    finding.error.reset();
    const at::Tensor& operand = call.operands[values.output.operand].values;
    finding.details.push_back({"where", fmt::format("{} of its storage changed, the first at {:+} from its own first",
                                                    base::describe_count(part.mismatch.wrong, "other element"),
                                                    part.mismatch.first - operand.storage_offset())});
    return;
  }
  // The limit has ruled out rounding, and the words for shards are about ranks.
  const bool has_pattern = shown.cause != report::Cause::kRounding && shown.cause != report::Cause::kShard &&
                           shown.summary.find("consistent with") == std::string::npos;
  if (has_pattern || shown.cause == report::Cause::kPrecision) {
    finding.details.push_back({"pattern", shown.summary});
  }
  if (const auto where = std::ranges::find(shown.details, "where", &report::Detail::label);
      where != shown.details.end()) {
    finding.details.push_back({"where", where->text.substr(0, where->text.find(" (shard"))});
  }
  const std::string size = whole.error && std::isfinite(*whole.error)
                               ? fmt::format("error {} of the tensor's norm; ", report::describe_number(*whole.error))
                               : "";
  finding.details.push_back({"size", size + (std::isfinite(evidence.ratio) ? report::describe_number(evidence.ratio) +
                                                                                 " times the limit for rounding"
                                                                           : "no rounding explains it")});
}

std::string summarise(const Call& call, const Evidence& evidence, const Conditions& conditions) {
  const std::string& name = call.traits->name;
  const Output& output = evidence.values.output;
  if (conditions.arrives_late) {
    return name + " returned before its result was written";
  }
  if (evidence.kind == Kind::kUnrepeatable) {
    return name + " is right to rounding, but gives other bits when it is repeated with the same inputs";
  }
  if (evidence.kind == Kind::kDamage) {
    const Operand& operand = call.operands[output.operand];
    return fmt::format(fmt::runtime(operand.is_written ? "{} writes outside the elements of {}"
                                                       : "{} writes to {}, which it may only read"),
                       name, operand.name);
  }
  return fmt::format("{} of {} is not what float64 gives from the same inputs", name_of(call, output), name);
}

// One line for the operator and one for each tensor, of a list only the one that belongs to `output`; then the other
// arguments that are not at their defaults.
std::string describe_call(const Call& call, const Output& output) {
  const auto item_of = [&](const Operand& operand) {
    return std::count_if(call.operands.data(), &operand,
                         [&](const Operand& other) { return other.argument == operand.argument; });
  };
  const std::ptrdiff_t shown = output.operand >= 0 ? item_of(call.operands[output.operand]) : std::max(output.item, 0);
  const c10::OperatorName& name = call.op.operator_name();
  std::vector<std::string> lines{fmt::format("{}{}{} on {}, {}", name.name, name.overload_name.empty() ? "" : ".",
                                             name.overload_name, call.device().str(),
                                             call.has_grad_mode ? "with gradients on" : "with gradients off")};
  std::vector<std::string> values;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const c10::Argument& declared = call.op.schema().arguments()[i];
    size_t tensors = 0;
    for (const Operand& operand : call.operands) {
      if (operand.argument == i && operand.is_number) {
        values.push_back(declared.name() + "=" + python_value(declared, operand.values.item()));
      } else if (operand.argument == i && (!call.arguments[i].isList() || item_of(operand) == shown)) {
        lines.push_back(describe_operand(operand));
      }
      tensors += operand.argument == i ? 1 : 0;
    }
    lines.back() += tensors > 1 ? fmt::format("; one of {}", tensors) : "";
    const std::string value = python_value(declared, call.arguments[i]);
    if (tensors == 0 && value != python_value(declared, declared.default_value().value_or(c10::IValue()))) {
      constexpr size_t kLongest = 60;
      values.push_back(declared.name() + "=" + (value.size() > kLongest ? value.substr(0, kLongest) + "..." : value));
    }
  }
  if (!values.empty()) {
    lines.push_back(fmt::format("{}", fmt::join(values, ", ")));
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

// The file and line of the torch.library.Library that holds the device's kernel, or "" if it was registered from C++.
std::string python_registration_of(const Call& call) {
  const c10::DispatchKey key = c10::computeDispatchKey(std::nullopt, std::nullopt, call.device());
  const std::string lead = fmt::format("{}: registered at ", c10::toString(key));
  std::istringstream table(call.op.dumpComputedTable());
  for (std::string line; std::getline(table, line);) {
    if (line.starts_with(lead) && line.find(".py:") != line.npos) {
      return std::filesystem::path(line.substr(lead.size(), line.rfind(" [") - lead.size())).filename();
    }
  }
  return "";
}

}  // namespace

void describe_fault(const Call& call, const Evidence& evidence, const Conditions& conditions,
                    report::Finding& finding) {
  using report::Cause;
  finding.operator_name = call.traits->name;
  finding.cause = conditions.arrives_late
                      ? Cause::kRace
                      : (evidence.kind == Kind::kUnrepeatable ? Cause::kNondeterminism : Cause::kOperator);
  finding.summary = summarise(call, evidence, conditions);
  finding.details.push_back({"call", describe_call(call, evidence.values.output)});
  if (const std::string place = python_registration_of(call); !place.empty()) {
    finding.details.push_back(
        {"kernel", "registered through the library at " + place + ", which a reproducer needs too"});
  }
  if (conditions.needs_strides) {
    finding.details.push_back({"only", "with these strides and offsets; with contiguous inputs it is sound"});
  }
  if (conditions.needs_grad_mode) {
    finding.details.push_back({"only", call.has_grad_mode ? "with gradients on; under no_grad it is sound"
                                                          : "under no_grad; with gradients on it is sound"});
  }
  if (conditions.faulty_repeats < tuning::kConfirmations && evidence.kind != Kind::kUnrepeatable &&
      !conditions.arrives_late) {
    finding.details.push_back({"repeats", fmt::format("{} of {} with the same inputs had the fault, so the kernel has "
                                                      "a race, reads memory that was never written, or keeps state",
                                                      conditions.faulty_repeats, tuning::kConfirmations)});
  }
  add_diagnosis(call, evidence, finding);
}

}  // namespace rankwise::operators
