#include "check/trace/events.hpp"

#include <algorithm>
#include <limits>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.hpp"

namespace rankwise::check {
namespace {

using nlohmann::json;

constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;

tensor::Shape read_shape(const json& list) {
  auto shape = list.get<tensor::Shape>();
  std::int64_t elements = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || size > kMaxElements / elements) {
      throw base::Error("impossible shape " + list.dump());
    }
    elements *= std::max<std::int64_t>(size, 1);
  }
  return shape;
}

// The judge turns a placement into offsets with no bounds checks, so it must fit both the local and the whole shape.
Placement read_placement(const json& object, const tensor::Shape& local) {
  Placement placement{.whole = read_shape(object.at("whole")),
                      .flat = object.value("flat", false),
                      .summed_over = object.value("summed_over", std::vector<int>{}),
                      .weight = object.value("weight", 1.0)};
  const tensor::Shape outer = placement.flat ? tensor::Shape{tensor::numel_of(placement.whole)} : placement.whole;
  const tensor::Shape inner = placement.flat ? tensor::Shape{tensor::numel_of(local)} : local;
  const json& held = object.at("held");
  bool fits = held.size() == outer.size() && inner.size() == outer.size();
  for (size_t dim = 0; fits && dim < outer.size(); ++dim) {
    auto& ranges = placement.held.emplace_back();
    std::int64_t left = inner[dim];
    for (const json& pair : held.at(dim)) {
      const Range range{.start = pair.at(0), .count = pair.at(1)};
      fits = fits && range.start >= 0 && range.count >= 0 && range.count <= std::min(left, outer[dim] - range.start);
      left -= fits ? range.count : 0;
      ranges.push_back(range);
    }
    fits = fits && left == 0;
  }
  if (!fits) {
    throw base::Error("a placement does not fit its tensor");
  }
  return placement;
}

// JSON has no infinity: a sum that overflowed is written as null.
double read_sum(const json& value) {
  return value.is_null() ? std::numeric_limits<double>::infinity() : value.get<double>();
}

}  // namespace

std::vector<Range> ranges_of(const std::vector<std::pair<std::int64_t, std::int64_t>>& starts_and_counts) {
  std::vector<Range> ranges;
  std::ranges::transform(starts_and_counts, std::back_inserter(ranges),
                         [](const auto& pair) { return Range{pair.first, pair.second}; });
  return ranges;
}

Role Role::named(const std::string& name) {
  static std::mutex mutex;
  static std::set<std::string> names;
  const std::scoped_lock lock(mutex);
  Role role = kInitial;
  role.name_ = *names.insert(name).first;
  return role;
}

void to_json(json& json, const Range& range) { json = {range.start, range.count}; }

void to_json(json& json, const Placement& placement) {
  json = {{"whole", placement.whole}, {"held", placement.held}};
  if (placement.flat) {
    json["flat"] = true;
  } else {
    json.update({{"summed_over", placement.summed_over}, {"weight", placement.weight}});
  }
}

void from_json(const json& json, TensorEvent& event) {
  event.key = json.at("key");
  event.role = Role::named(json.at("role"));
  event.iteration = json.at("round");
  event.model = json.value("model", -1);
  event.name = json.at("name");
  event.aliases = json.value("aliases", std::vector<std::string>{});
  event.call = json.value("call", -1);
  event.slot = json.value("slot", "");
  event.computed = json.value("computed", false);
  event.held = json.value("held", false);
  event.zero = json.value("zero", false);
  event.still = json.value("still", false);
  event.origin = json.value("origin", "");
  event.hash = json.value("hash", "");
  event.sketch = json.value("sketch", "");
  event.is_whole = event.sketch.empty() || json.value("whole", false);
  event.time = json.value("time", 0.0);
  // Both become file names.
  if ((event.hash + event.sketch).find_first_not_of("0123456789abcdef") != std::string::npos) {
    throw base::Error("a hash is not hexadecimal");
  }
  if (event.hash.empty() && event.role != Role::kGradient) {
    throw base::Error("a tensor has no hash");
  }
  if (!event.hash.empty()) {
    event.dtype = tensor::dtype_from_code(json.at("dtype").get<std::string>());
    event.shape = read_shape(json.at("shape"));
    if (json.contains("placement")) {
      event.placement = read_placement(json["placement"], event.shape);
    }
  }
  if (json.contains("distance")) {
    const auto& distance = json["distance"];
    event.distance = {.error2 = read_sum(distance.at("error2")),
                      .drift = read_sum(distance.at("drift")),
                      .row_error2 = read_sum(distance.at("row_error2")),
                      .non_finite = distance.at("non_finite")};
  }
}

void from_json(const json& json, CallEvent& event) {
  event.id = json.at("id");
  event.parent = json.at("parent");
  event.pass = json.at("pass");
  event.iteration = json.at("round");
  event.model = json.at("model");
  event.name = json.at("name");
  event.type = json.at("type");
  event.sources = json.value("sources", std::vector<int>{});
  event.grad = json.value("grad", false);
  event.random = json.value("random", false);
  event.batch_statistics = json.value("batch_statistics", false);
  event.follows_draw = json.value("follows_draw", false);
  event.returns_input = json.value("returns_input", event.type == "Identity");
  event.criterion = json.value("criterion", false);
  event.evaluates = json.value("evaluates", false);
  event.mark = json.value("mark", false);
  event.staged = json.value("staged", false);
}

void from_json(const json& json, StepEvent& event) {
  event.iteration = json.at("round");
  event.step = json.at("step");
  event.kind = json.at("kind");
  event.learning_rates = json.value("learning_rates", std::vector<double>{});
  event.hyperparameters = json.value("hyperparameters", decltype(event.hyperparameters){});
}

void from_json(const json& json, NumberEvent& event) {
  event.iteration = json.at("round");
  event.source = json.at("source");
  event.column = json.at("column");
  event.reduced = json.at("reduced");
  std::ranges::transform(json.at("values"), std::back_inserter(event.values), read_sum);
}

void from_json(const json& json, BatchEvent& event) {
  event.id = json.at("id");
  event.iteration = json.at("round");
  event.rows = json.at("rows");
  event.random = json.value("random", false);
  event.opaque = json.value("opaque", false);
  event.length = json.value("length", std::int64_t{-1});
  event.workers = json.value("workers", 0);
  event.shuffles = json.value("shuffles", false);
  event.lists = json.value("lists", decltype(event.lists){});
  if (json.contains("sampler")) {
    const auto& sampler = json["sampler"];
    event.sampler = {.replicas = sampler.at("replicas"), .rank = sampler.at("rank"), .seed = sampler.at("seed")};
  }
}

}  // namespace rankwise::check
