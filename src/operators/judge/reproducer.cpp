#include "operators/judge/reproducer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/atomic_file.hpp"
#include "operators/judge/elements.hpp"
#include "tensor/aten/dtype.hpp"
#include "tensor/aten/storages.hpp"
#include "tensor/diagnose/python_repr.hpp"
#include "tensor/io/safetensors.hpp"

namespace rankwise::operators {
namespace {

constexpr const char* kScript = R"(import json, pathlib, torch

FAULT = {summary}
DEVICE = {device}
raw = pathlib.Path(__file__).with_name("inputs.safetensors").read_bytes()
start = 8 + int.from_bytes(raw[:8], "little")

def load(name, dtype=torch.float64):
    begin, end = json.loads(raw[8:start])[name]["data_offsets"]
    return torch.frombuffer(bytearray(raw[start + begin : start + end]), dtype=dtype)

def run():
{operands}    with torch.{mode}():
        result = torch.ops.aten.{name}({arguments})
    return {output}.detach().cpu().double().flatten()

{check}print("right on", DEVICE)
)";

constexpr const char* kAgainstStored = R"(expected, rounding = load("expected"), load("rounding")  # {}
for _ in range({}):
    actual = run()
    assert actual.shape == expected.shape, FAULT
    excused = actual.isclose(expected, 0, 0, equal_nan=True) | rounding.isinf()
    ratio = ((actual - expected).abs() / rounding).masked_fill(excused, 0)
    excess = (ratio.max() / {:.4g}).maximum(ratio.square().mean().sqrt() / {:.4g})
    assert excess <= 1, f"{{FAULT}}: {{excess:.3g}} times the limit for rounding"
)";

constexpr const char* kAgainstItself = R"(first = run()
for _ in range({}):
    assert run().allclose(first, 0, 0, equal_nan=True), FAULT
)";

// A string of JSON is one of Python too.
std::string python_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

std::string python_number(double number) {
  return std::isfinite(number) ? tensor::python_float(number) : fmt::format("float(\"{}\")", number);
}

std::string python_dtype(at::ScalarType type) { return c10::str("torch.", c10::getDtypeNames(type).first); }

// The script's variables have a prefix, because an operand may be called `input` or `from`.
std::string variable_of(const Operand& operand) { return "x_" + operand.name; }

class Script {
 public:
  explicit Script(const Call& call) : call_(call) {
    std::ranges::for_each(call.operands, [&](const Operand& operand) { add_operand(operand); });
  }

  void add_tensor(const std::string& name, const at::Tensor& dense) {
    tensors_.emplace_back(name, tensor::TensorView{tensor::dtype_of(dense.scalar_type()).value(), dense.sizes().vec(),
                                                   static_cast<const std::byte*>(dense.const_data_ptr())});
  }

  void write_tensors(const std::filesystem::path& path) const {
    base::AtomicFile file(path);
    file.append(tensor::safetensors_header(tensors_));
    for (const auto& [name, view] : tensors_) {
      file.append({reinterpret_cast<const char*>(view.data), view.bytes()});
    }
    file.publish();
  }

  [[nodiscard]] const std::string& operands() const { return operands_; }

  [[nodiscard]] std::string arguments() const {
    std::vector<std::string> texts;
    auto next = call_.operands.begin();
    for (size_t i = 0; i < call_.arguments.size(); ++i) {
      const c10::Argument& declared = call_.op.schema().arguments()[i];
      texts.push_back((declared.kwarg_only() ? declared.name() + "=" : "") +
                      argument(declared, call_.arguments[i], next));
    }
    return fmt::format("{}", fmt::join(texts, ", "));
  }

  [[nodiscard]] std::string output(const Evidence& evidence) const {
    const Output& output = evidence.values.output;
    std::string text = "result";
    if (output.operand < 0) {
      text += call_.op.schema().returns().size() > 1 ? fmt::format("[{}]", output.position) : "";
      text += output.item >= 0 ? fmt::format("[{}]", output.item) : "";
    } else if (const Operand& operand = call_.operands[output.operand]; evidence.kind == Evidence::Kind::kDamage) {
      text = fmt::format("{}.detach().as_strided(({},), (1,), 0)", variable_of(operand),
                         operand.values.storage().nbytes() / operand.values.element_size());
      return operand.values.is_complex() ? fmt::format("torch.view_as_real({})", text) : text;
    } else {
      text = variable_of(operand);
    }
    return output.tensor.is_complex() ? fmt::format("torch.view_as_real({}.resolve_conj())", text) : text;
  }

 private:
  void add_operand(const Operand& operand) {
    const at::Tensor& values = operand.values;
    if (operand.is_number) {
      return;
    }
    const at::ScalarType type = c10::toRealValueType(values.scalar_type());
    const auto [first, is_new] = storages_.try_emplace(tensor::storage_of(values), &operand);
    std::string source = variable_of(*first->second) + ".detach()";
    if (values.numel() == 0) {
      source = fmt::format("torch.empty(0, dtype={}, device=DEVICE)", python_dtype(values.scalar_type()));
    } else if (is_new) {
      add_tensor(operand.name,
                 view_of(values.storage(), type,
                         static_cast<std::int64_t>(values.storage().nbytes() / c10::elementSize(type)), 1, 0));
      source = fmt::format("load({}, {}){}", python_string(operand.name), python_dtype(values.scalar_type()),
                           operand.device == call_.device() ? ".to(DEVICE)" : "");
    }
    const bool is_leaf = operand.requires_grad && !operand.is_written && call_.argument("out").isNone();
    operands_ += fmt::format("    {} = {}.as_strided({}, {}, {}){}{}{}\n", variable_of(operand), source,
                             tensor::python_tuple(values.sizes().vec()), tensor::python_tuple(values.strides().vec()),
                             values.storage_offset(), values.is_conj() ? ".conj()" : "",
                             values.is_neg() ? "._neg_view()" : "", is_leaf ? ".requires_grad_()" : "");
  }

  static std::string argument(const c10::Argument& declared, const c10::IValue& value,
                              std::vector<Operand>::const_iterator& next) {
    if (value.isTensor() && value.toTensor().defined()) {
      const Operand& operand = *next++;
      return operand.is_number ? python_value(declared, operand.values.item()) : variable_of(operand);
    }
    if (!value.isList()) {
      return value.isDevice() && !value.toDevice().is_cpu() ? "DEVICE" : python_value(declared, value);
    }
    std::vector<std::string> items;
    std::ranges::for_each(value.toListRef(),
                          [&](const c10::IValue& item) { items.push_back(argument(declared, item, next)); });
    return fmt::format("[{}]", fmt::join(items, ", "));
  }

  const Call& call_;
  std::map<const c10::StorageImpl*, const Operand*> storages_;
  std::vector<std::pair<std::string, tensor::TensorView>> tensors_;
  std::string operands_;
};

}  // namespace

std::string python_value(const c10::Argument& declared, const c10::IValue& value) {
  const std::string type = declared.real_type()->str();
  if (value.isInt() && type.starts_with("ScalarType")) {
    return python_dtype(value.toScalarType());
  }
  if (value.isInt() && type.starts_with("MemoryFormat")) {
    constexpr std::array kNames{"contiguous_format", "preserve_format", "channels_last", "channels_last_3d"};
    return std::string("torch.") + kNames.at(value.toInt());
  }
  if (value.isInt()) {
    return type.starts_with("Layout") ? "torch.strided" : std::to_string(value.toInt());
  }
  if (value.isList()) {
    std::vector<std::string> items;
    std::ranges::for_each(value.toListRef(),
                          [&](const c10::IValue& item) { items.push_back(python_value(declared, item)); });
    return fmt::format("[{}]", fmt::join(items, ", "));
  }
  if (value.isComplexDouble()) {
    return fmt::format("complex({}, {})", python_number(value.toComplexDouble().real()),
                       python_number(value.toComplexDouble().imag()));
  }
  if (value.isString() || value.isDevice()) {
    return python_string(value.isString() ? value.toStringRef() : value.toDevice().str());
  }
  if (value.isBool()) {
    return value.toBool() ? "True" : "False";
  }
  return value.isDouble() ? python_number(value.toDouble()) : "None";
}

void write_reproducer(const std::filesystem::path& folder, const Call& call, const Evidence& evidence, int runs,
                      const std::string& summary) {
  Script script(call);
  std::string check = fmt::format(kAgainstItself, runs);
  if (const WrongOutput& values = evidence.values; evidence.kind != Evidence::Kind::kUnrepeatable) {
    script.add_tensor("expected", values.expected);
    script.add_tensor("rounding", values.rounding);
    const char* meaning = evidence.kind == Evidence::Kind::kDamage
                              ? "The storage before the call; inf where the call may write."
                              : "Float64 on the CPU; the error that one rounding explains.";
    check = fmt::format(kAgainstStored, meaning, runs, values.limits.worst, values.limits.root_mean_square);
  }
  const c10::OperatorName& name = call.op.operator_name();
  std::filesystem::create_directories(folder);
  base::AtomicFile file(folder / "reproduce.py");
  file.append(fmt::format(
      kScript, fmt::arg("summary", python_string(summary)),
      fmt::arg("device", python_string(c10::DeviceTypeName(call.device().type(), /*lower_case=*/true))),
      fmt::arg("operands", script.operands()), fmt::arg("mode", call.has_grad_mode ? "enable_grad" : "no_grad"),
      fmt::arg("name", name.name.substr(name.name.find("::") + 2) + "." +
                           (name.overload_name.empty() ? "default" : name.overload_name)),
      fmt::arg("arguments", script.arguments()), fmt::arg("output", script.output(evidence)),
      fmt::arg("check", check)));
  file.publish();
  script.write_tensors(folder / "inputs.safetensors");  // A script that is newer than this has been edited.
}

}  // namespace rankwise::operators
