#include "check/explain/location.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "check/align/shared_lines.hpp"
#include "tensor/diagnose/error_profile.hpp"

namespace rankwise::check {
namespace {

const Shard& worst_of(const Shards& copies, const Limit& limit) {
  return *std::ranges::max(copies, {}, [&](const Shard* copy) { return limit.ratio(copy->distance); });
}

std::string describe_lines(const JudgedPair& judged) {
  const TensorPair& pair = *judged.pair;
  const StoredValues values = pair.reference.values();
  if (!values.sketch) {
    return "not known";
  }
  std::vector<tensor::SketchPart> parts;
  for (const Shards& copies : pair.copies()) {
    parts.push_back(part_of(worst_of(copies, judged.limit), *values.sketch));
  }
  std::vector<const tensor::SketchPart*> listed;
  std::ranges::transform(parts, std::back_inserter(listed), [](const tensor::SketchPart& part) { return &part; });
  const tensor::ByAxis<std::vector<double>> errors = tensor::line_errors(listed, *values.sketch);
  std::vector<std::string> places;
  for (const tensor::Axis axis : tensor::kAxes) {
    const char* noun = axis == tensor::Axis::kRows ? "rows" : "columns";
    if (const auto wrong = tensor::find_wrong_slices(errors[axis], judged.limit.whole)) {
      places.push_back(fmt::format("{} {}", noun, wrong->names));
    }
  }
  const bool is_matrix = pair.reference.shape.size() == 2;
  return places.empty() ? "spread over the whole tensor"
                        : fmt::format("{}{}", fmt::join(places, ", and "),
                                      is_matrix ? "" : fmt::format(" of its matrix of {} rows", errors.rows.size()));
}

}  // namespace

void add_location(const JudgedPair& judged, report::Finding& finding) {
  if (!judged.pair->want_whole()) {
    finding.details.push_back({"where", describe_lines(judged) + ", as far as sketches show"});
    return;
  }
  const tensor::Tensor reference = judged.pair->reference.open();
  tensor::ErrorProfile profile(reference, judged.pair->total.expected2);
  for (const Shards& copies : judged.pair->copies()) {
    std::vector<int> ranks;
    for (const Shard* copy : copies) {
      ranks.insert(ranks.end(), copy->ranks.begin(), copy->ranks.end());
    }
    std::ranges::sort(ranks);
    const Shard& worst = worst_of(copies, judged.limit);
    profile.add(worst.value.open(), worst.spans, std::move(ranks));
  }
  finding.details.push_back({"where", profile.describe(judged.limit.whole)});
  finding.map = profile.map();
}

}  // namespace rankwise::check
