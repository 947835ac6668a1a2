#include "check/trace/sketch_file.hpp"

#include <algorithm>
#include <cmath>

#include "base/atomic_file.hpp"
#include "base/error.hpp"
#include "check/trace/sketching.hpp"
#include "tensor/io/safetensors.hpp"

namespace rankwise::check {
namespace {

using tensor::Axis;
using tensor::DType;
using tensor::LineSums;

const tensor::ByAxis<std::string> kNames{"rows", "columns"};
constexpr const char* kDigests = ".digests";
constexpr const char* kNonFinite = ".non_finite";
constexpr const char* kSample = "sample";

class FileContent {
 public:
  template <typename Number>
  void add(const std::string& name, DType dtype, tensor::Shape shape, const std::vector<Number>& values) {
    entries_.emplace_back(name, tensor::TensorView{dtype, std::move(shape)});
    data_.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Number));
  }
  void add_reals(const std::string& name, tensor::Shape shape, const std::vector<double>& values, bool is_float64) {
    is_float64 ? add(name, DType::kF64, std::move(shape), values)
               : add(name, DType::kF32, std::move(shape), std::vector<float>(values.begin(), values.end()));
  }
  [[nodiscard]] std::string bytes() const { return tensor::safetensors_header(entries_) + data_; }

 private:
  std::vector<std::pair<std::string, tensor::TensorView>> entries_;
  std::string data_;
};

void read_lines_and_sample(const std::filesystem::path& file, tensor::Sketch& sketch) {
  const std::map<std::string, tensor::Tensor> tensors = tensor::map_safetensors(file);
  const auto entry = [&](const std::string& name, const tensor::Shape& shape) -> const tensor::Tensor& {
    const auto found = tensors.find(name);
    if (found == tensors.end() || found->second.shape != shape) {
      throw base::Error(file.string() + " does not hold the sketch that the trace describes");
    }
    return found->second;
  };
  for (const Axis axis : tensor::kAxes) {
    if (axis == Axis::kColumns && !tensors.contains(kNames[axis])) {
      break;
    }
    const std::int64_t count = sketch.frame.lines(axis);
    const tensor::Tensor& sums = entry(kNames[axis], {count, tensor::kSketchSums});
    const tensor::Tensor& digests = entry(kNames[axis] + kDigests, {count});
    const tensor::Tensor* counts =
        tensors.contains(kNames[axis] + kNonFinite) ? &entry(kNames[axis] + kNonFinite, {count, 3}) : nullptr;
    for (std::int64_t i = 0; i < count; ++i) {
      LineSums& line = sketch.lines[axis].emplace_back(LineSums{.digest = static_cast<std::uint32_t>(digests.at(i))});
      for (int sum = 0; sum < tensor::kSketchSums; ++sum) {
        line.sums[sum] = sums.at((i * tensor::kSketchSums) + sum);
      }
      for (int kind = 0; counts != nullptr && kind < 3; ++kind) {
        line.non_finite[kind] = static_cast<std::uint32_t>(counts->at((i * 3) + kind));
      }
    }
  }
  const tensor::Tensor& sample = entry(kSample, {std::ssize(sketch.frame.sampled(sketch.sample_stride))});
  for (std::int64_t i = 0; i < sample.numel(); ++i) {
    sketch.sample.push_back(sample.at(i));
  }
}

}  // namespace

void write_sketch(const std::filesystem::path& file, const tensor::Sketch& sketch, bool is_float64) {
  FileContent content;
  for (const Axis axis : tensor::kAxes) {
    std::vector<double> sums;
    std::vector<std::uint32_t> digests;
    std::vector<std::uint32_t> counts;
    for (const LineSums& line : sketch.lines[axis]) {
      sums.insert(sums.end(), line.sums.begin(), line.sums.end());
      digests.push_back(line.digest);
      counts.insert(counts.end(), line.non_finite.begin(), line.non_finite.end());
    }
    const std::int64_t lines = std::ssize(digests);
    const bool fits = sketch.dtype != DType::kF64 && std::ranges::all_of(sums, [](double sum) {
                        return sum == 0 || std::isnormal(static_cast<float>(sum));
                      });
    if (lines > 0) {
      content.add_reals(kNames[axis], {lines, tensor::kSketchSums}, sums, is_float64 || !fits);
      content.add(kNames[axis] + kDigests, DType::kU32, {lines}, digests);
    }
    if (std::ranges::any_of(counts, [](std::uint32_t count) { return count > 0; })) {
      content.add(kNames[axis] + kNonFinite, DType::kU32, {lines, 3}, counts);
    }
  }
  content.add_reals(kSample, {std::ssize(sketch.sample)}, sketch.sample, sketch.dtype == DType::kF64);
  base::AtomicFile output(file);
  output.append(content.bytes());
  output.publish();
}

tensor::Sketch open_sketch(const TensorStore& store, const TensorEvent& event) {
  const std::filesystem::path file = store.file_of(event.sketch);
  const tensor::Shape& whole = event.placement ? event.placement->whole : event.shape;
  std::optional<tensor::SketchFrame> frame = frame_of(event.shape, event.placement);
  if (!frame) {
    throw base::Error(file.string() + " is named as the sketch of a tensor that can have none");
  }
  tensor::Sketch sketch{.dtype = event.dtype,
                        .frame = *std::move(frame),
                        .sample_stride = sample_stride_of(event.role, tensor::numel_of(whole))};
  read_lines_and_sample(file, sketch);
  return sketch;
}

}  // namespace rankwise::check
