#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <functional>
#include <random>

#include "check/judge/verdict.hpp"
#include "process/scratch_folder.hpp"

// Builds the traces of imagined runs in milliseconds. A test makes a Script for the reference, derives one for each
// rank, changes what it wants to be wrong, and gets the verdict. Values are random and do not follow from each other.
namespace rankwise::check::synthetic {

/// A vector, or a matrix whose rows are the samples.
struct Values {
  tensor::Shape shape;
  std::vector<double> data;

  static Values random(const tensor::Shape& shape, unsigned seed) {
    std::mt19937 generator(seed);
    std::normal_distribution<double> normal;
    Values values{shape, std::vector<double>(tensor::numel_of(shape))};
    std::ranges::generate(values.data, [&] { return normal(generator); });
    return values;
  }
  static Values constant(const tensor::Shape& shape, double value) {
    return {shape, std::vector<double>(tensor::numel_of(shape), value)};
  }

  [[nodiscard]] Values take(size_t dim, const IndexMap& indices) const {
    Values part{shape, {}};
    part.shape[dim] = std::ssize(indices);
    const std::int64_t width = shape.size() == 2 ? shape[1] : 1;
    for (const std::int64_t row : dim == 0 ? indices : index_run(0, shape[0])) {
      for (const std::int64_t column : dim == 1 ? indices : index_run(0, width)) {
        part.data.push_back(data[(row * width) + column]);
      }
    }
    return part;
  }
  [[nodiscard]] Values chunk(size_t dim, int index, int count) const {
    return take(dim, index_run(shape[dim] / count * index, shape[dim] / count));
  }
  [[nodiscard]] Values plus(const Values& other, double factor = 1) const {
    Values sum = *this;
    std::ranges::transform(data, other.data, sum.data.begin(), [&](double a, double b) { return a + (factor * b); });
    return sum;
  }
  [[nodiscard]] Values times(double factor) const { return plus(*this, factor - 1); }
  /// With an unrelated error of about `size` times its norm.
  [[nodiscard]] Values spoilt(double size, unsigned seed = 99) const { return plus(random(shape, seed), size); }
};

/// One tensor that a rank records. An output stands for its call as well.
struct Entry {
  std::string kind;  ///< initial, input, output, unclipped, gradient or updated.
  int step = 0;
  std::string name;  ///< Empty for the model's own input and output.
  Values values;     ///< Empty for a gradient that is None.
  int model = 0;
  std::optional<Placement> placement{};
  std::optional<Values> gradient{};  ///< Of an output.
  std::string type = "Linear";
  bool is_aside = false;  ///< An output that the next call does not use.
  bool is_held = true;
  bool has_grad = true;
  std::vector<std::string> aliases{};
};

struct Script {
  std::vector<Entry> entries;
  tensor::DType dtype = tensor::DType::kF32;
  int steps = 2;  ///< Entries of later steps come after the last.
  bool stopped = true;
  std::map<std::string, std::string> facts{};

  /// `nth` counts entries that are alike in all three.
  Entry& at(const std::string& kind, int step, const std::string& name, int nth = 0) {
    return *std::ranges::find_if(
        entries, [&](const Entry& e) { return e.kind == kind && e.step == step && e.name == name && nth-- == 0; });
  }
  /// Every entry of a kind from `step` on whose name begins with `prefix`. An empty kind is any.
  void each(const std::string& kind, int step, const std::string& prefix, const std::function<void(Entry&)>& change) {
    for (Entry& entry : entries) {
      if ((kind.empty() || entry.kind == kind) && entry.step >= step && entry.name.starts_with(prefix)) {
        change(entry);
      }
    }
  }
  void insert_before(const Entry& place, Entry entry) {
    entries.insert(entries.begin() + (&place - entries.data()), std::move(entry));
  }
};

inline constexpr std::int64_t kSamples = 24;
inline constexpr std::int64_t kWidth = 24;
inline const std::vector<std::string> kLayers{"layers.0", "layers.1", "layers.2", "layers.3"};

inline unsigned seed_of(const std::string& name, int step) {
  return static_cast<unsigned>(std::hash<std::string>()(name)) + static_cast<unsigned>(step);
}

inline void add_pass(Script& script, int step, bool has_grad = true) {
  const auto add = [&](const char* kind, const std::string& name, const std::string& like) {
    script.entries.push_back({.kind = kind,
                              .step = step,
                              .name = name,
                              .values = Values::random({kSamples, kWidth}, seed_of(like, step)),
                              .type = name.empty() ? "Net" : "Linear",
                              .has_grad = has_grad});
  };
  add("input", "", "input");
  std::ranges::for_each(kLayers, [&](const std::string& layer) { add("output", layer, layer); });
  add("output", "", kLayers.back());
  if (has_grad) {
    script.entries.back().gradient = Values::random({kSamples, kWidth}, seed_of("loss", step));
  }
}

/// One process that trains four square layers, each called on the one before.
inline Script one_process(tensor::DType dtype = tensor::DType::kF32, int steps = 2) {
  Script script{.entries = {}, .dtype = dtype, .steps = steps};
  std::map<std::string, Values> weights;
  for (const std::string& layer : kLayers) {
    for (const auto& [name, shape] :
         {std::pair(layer + ".weight", tensor::Shape{kWidth, kWidth}), {layer + ".bias", {kWidth}}}) {
      script.entries.push_back({"initial", 0, name, weights[name] = Values::random(shape, seed_of(name, -1))});
    }
  }
  for (int step = 0; step < steps; ++step) {
    add_pass(script, step);
    for (auto& [name, weight] : weights) {
      const Values gradient = Values::random(weight.shape, seed_of(name, step));
      script.entries.push_back({"gradient", step, name, gradient});
      script.entries.push_back({"updated", step, name, weight = weight.plus(gradient, -0.2)});
    }
  }
  return script;
}

using Ranks = std::vector<Script>;

/// Each rank has a chunk of the samples and a loss that is their mean. Gradients differ from the reference's by
/// rounding.
inline Ranks data_parallel(const Script& reference, int world = 2) {
  Ranks ranks(world, reference);
  for (int rank = 0; rank < world; ++rank) {
    for (Entry& entry : ranks[rank].entries) {
      if ((entry.kind == "input" || entry.kind == "output") && !entry.values.shape.empty()) {
        entry.values = entry.values.chunk(0, rank, world);
        entry.gradient =
            entry.gradient ? std::optional(entry.gradient->chunk(0, rank, world).times(world)) : std::nullopt;
      } else if (entry.kind == "gradient" || entry.kind == "unclipped") {
        entry.values = entry.values.plus(entry.values.times(tensor::unit_roundoff(reference.dtype)));
      }
    }
  }
  return ranks;
}

/// Cuts the parameters that begin with `prefix`, and their gradients, into chunks of rows.
inline void shard(Ranks& ranks, const std::string& prefix, bool is_declared) {
  const int world = static_cast<int>(ranks.size());
  for (int rank = 0; rank < world; ++rank) {
    ranks[rank].each("", 0, prefix, [&](Entry& entry) {
      const tensor::Shape whole = entry.values.shape;
      if (entry.kind == "output") {
        return;
      }
      entry.values = entry.values.chunk(0, rank, world);
      Placement placement{.whole = whole, .held = {{{whole[0] / world * rank, whole[0] / world}}}};
      placement.held.resize(whole.size(), {{0, whole.back()}});
      entry.placement = is_declared ? std::optional(placement) : std::nullopt;
    });
  }
}

/// Holds the traces, which a judgement points into.
class Traces {
 public:
  Traces() { std::filesystem::create_directory(scratch_.path / "tensors"); }

  const Run& add(const Ranks& ranks) {
    Run& run = runs_.emplace_back(Run{TensorStore(scratch_.path), static_cast<int>(ranks.size()), {}});
    for (const Script& script : ranks) {
      run.ranks.push_back(log_of(script, static_cast<int>(run.ranks.size()), run));
    }
    return run;
  }

  /// Every tensor of the reference gets a noise of one unit roundoff, unless `has_noise` is false.
  Judgement judge(const Script& reference, const Ranks& ranks, const Standard& standard = {}, bool has_noise = true) {
    const Run& expected = add({reference});
    const Comparison& comparison = comparisons_.emplace_back(compare_runs(expected, add(ranks)));
    Noise noise;
    if (has_noise) {
      noise.add(noise_run(expected, tensor::unit_roundoff(reference.dtype)), expected);
    }
    return check::judge(comparison, noise, standard);
  }

  /// The noise of tensors with this name is that many times larger.
  std::map<std::string, double> noisier;

 private:
  [[nodiscard]] Run noise_run(const Run& reference, double unit) const {
    Run run = reference;
    for (TensorEvent& event : run.ranks[0].tensors) {
      const tensor::Tensor tensor = reference.open(event);
      const tensor::Distance own = tensor::distance(tensor, tensor);
      const double size = unit * (noisier.contains(event.name) ? noisier.at(event.name) : 1);
      event.distance =
          tensor::Distance{.error2 = size * size * own.expected2, .row_error2 = size * size * own.row_expected2};
    }
    return run;
  }

  static void store(const Values& values, tensor::DType dtype, const Run& run, TensorEvent& event) {
    std::vector<float> wide;
    std::vector<std::uint16_t> narrow;
    for (const double value : values.data) {
      wide.push_back(static_cast<float>(tensor::round_to(dtype, value)));
      narrow.push_back(static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(wide.back()) >> 16U));
    }
    const void* data = dtype == tensor::DType::kBF16 ? static_cast<const void*>(narrow.data()) : wide.data();
    const tensor::TensorView view{dtype, values.shape, static_cast<const std::byte*>(data)};
    event.dtype = dtype;
    event.shape = values.shape;
    event.hash = hash_of(view);
    event.zero = event.role == Role::kGradient && std::ranges::count(wide, 0) == std::ssize(wide);
    run.store.add(event.hash, view);
  }

  static RankLog log_of(const Script& script, int rank, const Run& run) {
    static const std::map<std::string, Role> kRoles{{"initial", Role::kInitial},    {"input", Role::kInput},
                                                    {"output", Role::kOutput},      {"gradient", Role::kGradient},
                                                    {"unclipped", Role::kGradient}, {"updated", Role::kUpdated}};
    RankLog log{.rank = rank, .world = run.world, .ended = true, .stopped = script.stopped, .facts = script.facts};
    const auto add = [&](TensorEvent event, const Values& values) {
      if (!values.data.empty()) {
        store(values, script.dtype, run, event);
      }
      log.tensor_by_key[event.key] = log.tensors.size();
      log.tensors.push_back(std::move(event));
    };
    int calls = 0;
    int pass = 0;
    std::vector<int> sources;
    for (const Entry& entry : script.entries) {
      log.model_types.resize(std::max<size_t>(log.model_types.size(), entry.model + 1), "Net");
      const bool is_of_call = entry.kind == "input" || entry.kind == "output";
      pass = entry.kind == "input" ? calls++ : pass;
      sources.resize(entry.kind == "input" ? 0 : sources.size());
      const int call = !is_of_call ? -1 : (entry.name.empty() ? pass : calls++);
      const std::string key =
          fmt::format("{}{}/{}/{}{}", entry.kind == "initial" ? "" : fmt::format("{}/", entry.step), entry.kind,
                      entry.model, entry.name, is_of_call ? fmt::format("#{}", call) : "");
      add({.key = key,
           .role = kRoles.at(entry.kind),
           .round = entry.step,
           .model = entry.model,
           .name = entry.name,
           .aliases = entry.aliases,
           .call = call,
           .held = entry.is_held && entry.kind != "initial",
           .placement = entry.placement},
          entry.values);
      if (entry.gradient) {
        add({.key = key + "/gradient", .role = Role::kOutputGradient, .round = entry.step}, *entry.gradient);
      }
      if (entry.kind == "output") {
        log.calls.push_back({.id = call,
                             .parent = call == pass ? -1 : pass,
                             .pass = pass,
                             .round = entry.step,
                             .model = entry.model,
                             .name = entry.name,
                             .type = entry.type,
                             .sources = sources,
                             .grad = entry.has_grad,
                             .returns_input = entry.type == "Identity"});
        sources = entry.is_aside ? sources : std::vector{call};
        if (call == pass && entry.has_grad) {
          log.trained_passes.insert(pass);
        }
      }
    }
    for (int step = 0; step < script.steps; ++step) {
      log.steps.push_back({.round = step, .step = step, .kind = "optimizer"});
    }
    return log;
  }

  process::ScratchFolder scratch_;
  std::deque<Run> runs_;
  std::deque<Comparison> comparisons_;
};

/// "rounding", or "step 1 backward layers.0.bias scale 0,1".
inline std::string outcome_of(const report::Report& report) {
  if (report.findings.empty()) {
    return report::to_string(report.verdict);
  }
  const report::Finding& first = report.findings.front();
  return fmt::format("step {} {} {} {} {}", *first.step, report::to_string(*first.phase), first.name, report::to_string(first.cause),
                     fmt::join(first.ranks, ","));
}

}  // namespace rankwise::check::synthetic
