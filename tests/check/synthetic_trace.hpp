#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <deque>
#include <functional>

#include "check/explain/findings.hpp"
#include "check/trace/sketch_file.hpp"
#include "check/trace/sketching.hpp"
#include "process/scratch_folder.hpp"
#include "tensor/tensors.hpp"

// Builds synthetic traces in milliseconds. A test makes a RankSpec for the reference, derives one for each rank, plants
// a fault, and gets the verdict. The values are random, and are not computed from each other.
namespace rankwise::check::synthetic {

/// A vector, or a matrix whose rows are the samples.
struct Values {
  tensor::Shape shape;
  std::vector<double> data;

  static Values random(const tensor::Shape& shape, unsigned seed) {
    return {shape, tensor::normal(tensor::numel_of(shape), seed)};
  }
  static Values constant(const tensor::Shape& shape, double value) {
    return {shape, std::vector<double>(tensor::numel_of(shape), value)};
  }

  [[nodiscard]] Values take(size_t dim, const IndexMap& indices) const {
    Values part{shape, {}};
    part.shape[dim] = std::ssize(indices);
    const std::int64_t width = shape.size() == 2 ? shape[1] : 1;
    for (const std::int64_t row : dim == 0 ? indices : index_range(0, shape[0])) {
      for (const std::int64_t column : dim == 1 ? indices : index_range(0, width)) {
        part.data.push_back(data[(row * width) + column]);
      }
    }
    return part;
  }
  [[nodiscard]] Values chunk(size_t dim, int index, int count) const {
    return take(dim, index_range(shape[dim] / count * index, shape[dim] / count));
  }
  [[nodiscard]] Values plus(const Values& other, double factor = 1) const {
    Values sum = *this;
    std::ranges::transform(data, other.data, sum.data.begin(), [&](double a, double b) { return a + (factor * b); });
    return sum;
  }
  [[nodiscard]] Values times(double factor) const { return plus(*this, factor - 1); }
  /// A copy with a random error of about `size` times the norm of unit normal values.
  [[nodiscard]] Values with_error(double size, unsigned seed = 99) const { return plus(random(shape, seed), size); }
};

/// One tensor that a rank records. An output stands for its call as well.
struct Entry {
  std::string kind;  ///< initial, input, output, unclipped, gradient, updated, or another role.
  int step = 0;
  std::string name;  ///< Empty for the model's own input and output.
  Values values;     ///< Empty for a gradient that is None.
  int model = 0;
  std::optional<Placement> placement{};
  std::optional<Values> gradient{};  ///< Of an output.
  std::string type = "Linear";
  bool is_unused = false;  ///< An output that the next call does not use.
  bool has_grad = true;
  std::vector<std::string> aliases{};
  std::string slot{};  ///< Of state: its owner, its key in the optimizer, or its file.
};

struct RankSpec {
  std::vector<Entry> entries;
  tensor::DType dtype = tensor::DType::kF32;
  int steps = 2;  ///< Entries of later steps come after the last.
  bool stopped = true;
  std::map<std::string, std::string> facts{};
  std::vector<double> learning_rates{};
  std::vector<NumberEvent> numbers{};
  bool is_sketched = false;  ///< Every tensor that can have a sketch is stored only as one.

  Entry& at(const std::string& kind, int step, const std::string& name) {
    return *std::ranges::find_if(entries,
                                 [&](const Entry& e) { return e.kind == kind && e.step == step && e.name == name; });
  }
  /// Changes every entry of `kind` from `step` on whose name begins with `prefix`. An empty kind matches all.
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

inline void add_pass(RankSpec& spec, int step, bool has_grad = true) {
  const auto add = [&](const char* kind, const std::string& name, const std::string& like) {
    spec.entries.push_back({.kind = kind,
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
    spec.entries.back().gradient = Values::random({kSamples, kWidth}, seed_of("loss", step));
  }
}

/// One process that trains four square layers, each called on the one before.
inline RankSpec one_process(tensor::DType dtype = tensor::DType::kF32, int steps = 2) {
  RankSpec spec{.entries = {}, .dtype = dtype, .steps = steps};
  std::map<std::string, Values> weights;
  for (const std::string& layer : kLayers) {
    for (const auto& [name, shape] :
         {std::pair(layer + ".weight", tensor::Shape{kWidth, kWidth}), {layer + ".bias", {kWidth}}}) {
      spec.entries.push_back({"initial", 0, name, weights[name] = Values::random(shape, seed_of(name, -1))});
    }
  }
  for (int step = 0; step < steps; ++step) {
    add_pass(spec, step);
    for (auto& [name, weight] : weights) {
      const Values gradient = Values::random(weight.shape, seed_of(name, step));
      spec.entries.push_back({"gradient", step, name, gradient});
      spec.entries.push_back({"updated", step, name, weight = weight.plus(gradient, -0.2)});
    }
  }
  return spec;
}

using Ranks = std::vector<RankSpec>;

/// Each rank has a chunk of the samples and a loss that is their mean. Gradients differ only by rounding.
inline Ranks data_parallel(const RankSpec& reference, int world = 2) {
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

/// Splits the parameters whose names begin with `prefix`, and their gradients, into chunks of rows.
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

/// Owns the runs that a judgement points into.
class Traces {
 public:
  Traces() { std::filesystem::create_directory(scratch_.path / "tensors"); }

  const Run& add(const Ranks& ranks) {
    Run& run = runs_.emplace_back(Run{TensorStore(scratch_.path), static_cast<int>(ranks.size()), {}});
    for (const RankSpec& spec : ranks) {
      run.ranks.push_back(log_of(spec, static_cast<int>(run.ranks.size()), run));
    }
    return run;
  }

 private:
  static void store(const tensor::TensorView& view, bool is_sketched, const Run& run, TensorEvent& event) {
    const std::optional<SketchPlan> plan =
        SketchPolicy{.sketches_all = true}.plan(event.role, view.shape, event.placement);
    if (!is_sketched || !plan) {
      run.store.add(event.hash, view);
      return;
    }
    static int count = 0;
    event.is_whole = false;
    event.sketch = fmt::format("{:032x}", count++);
    tensor::Sketch sketch = sketch_of(view, plan->frame, plan->sample_stride);
    sketch.lines.columns.resize(plan->has_columns ? sketch.lines.columns.size() : 0);
    write_sketch(run.store.file_of(event.sketch), sketch, plan->is_float64);
  }

  static RankLog log_of(const RankSpec& spec, int rank, const Run& run) {
    RankLog log{.rank = rank, .world = run.world, .ended = true, .stopped = spec.stopped, .facts = spec.facts};
    const auto add = [&](TensorEvent event, const Values& values) {
      if (!values.data.empty()) {
        const std::vector<std::byte> bytes = tensor::encode(spec.dtype, values.data);
        const tensor::TensorView view{spec.dtype, values.shape, bytes.data()};
        event.dtype = spec.dtype;
        event.shape = values.shape;
        event.hash = hash_of(view);
        event.zero = event.role == Role::kGradient && std::ranges::count(values.data, 0) == std::ssize(values.data);
        store(view, spec.is_sketched, run, event);
      }
      log.tensor_by_key[event.key] = log.tensors.size();
      log.tensors.push_back(std::move(event));
    };
    int calls = 0;
    int pass = 0;
    std::vector<int> sources;
    for (const Entry& entry : spec.entries) {
      log.model_types.resize(std::max<size_t>(log.model_types.size(), entry.model + 1), "Net");
      const bool is_of_call = entry.kind == "input" || entry.kind == "output";
      pass = entry.kind == "input" ? calls++ : pass;
      sources.resize(entry.kind == "input" ? 0 : sources.size());
      const int call = !is_of_call ? (entry.kind == "saved" ? entry.step : -1) : (entry.name.empty() ? pass : calls++);
      const std::string key =
          fmt::format("{}{}/{}/{}{}", entry.kind == "initial" ? "" : fmt::format("{}/", entry.step), entry.kind,
                      entry.model, entry.name, is_of_call ? fmt::format("#{}", call) : "");
      add({.key = key,
           .role = Role::named(entry.kind == "unclipped" ? "gradient" : entry.kind),
           .iteration = entry.step,
           .model = entry.model,
           .name = entry.name,
           .aliases = entry.aliases,
           .call = call,
           .slot = entry.slot,
           .held = entry.kind != "initial",
           .placement = entry.placement},
          entry.values);
      if (entry.gradient) {
        add({.key = key + "/gradient", .role = Role::kOutputGradient, .iteration = entry.step}, *entry.gradient);
      }
      if (entry.kind == "output") {
        log.calls.push_back({.id = call,
                             .parent = call == pass ? -1 : pass,
                             .pass = pass,
                             .iteration = entry.step,
                             .model = entry.model,
                             .name = entry.name,
                             .type = entry.type,
                             .sources = sources,
                             .grad = entry.has_grad,
                             .returns_input = entry.type == "Identity"});
        sources = entry.is_unused ? sources : std::vector{call};
        if (call == pass && entry.has_grad) {
          log.trained_passes.insert(pass);
        }
      }
    }
    for (int step = 0; step < spec.steps; ++step) {
      log.steps.push_back(
          {.iteration = step, .step = step, .kind = "optimizer", .learning_rates = spec.learning_rates});
    }
    log.numbers = spec.numbers;
    return log;
  }

  process::ScratchFolder scratch_;
  std::deque<Run> runs_;
};

/// "rounding", or "step 1 backward layers.0.bias scale 0,1".
inline std::string outcome_of(const report::Report& report) {
  if (report.findings.empty()) {
    return report::to_string(report.verdict);
  }
  const report::Finding& first = report.findings.front();
  return fmt::format("step {} {} {} {} {}", *first.step, report::to_string(*first.phase), first.name,
                     report::to_string(first.cause), fmt::join(first.ranks, ","));
}

}  // namespace rankwise::check::synthetic
