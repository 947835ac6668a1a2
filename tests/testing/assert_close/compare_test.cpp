#include "rankwise/compare.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/quantize_per_tensor.h>
#include <gtest/gtest-spi.h>

#include <limits>
#include <thread>

#include "rankwise/gtest.hpp"
#include "testing/assert_close/values.hpp"

namespace rankwise {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

at::Tensor good() { return at::arange(24, at::kFloat).view({4, 6}); }

at::Tensor bad() {
  at::Tensor tensor = good();
  tensor[2][3] += 1;
  return tensor;
}

at::Tensor quantized(const at::Tensor& tensor) { return at::quantize_per_tensor(tensor, 0.25, 3, at::kQUInt8); }

// The expected messages are what torch.testing.assert_close says of the same tensors.
TEST(Compare, GivesTheStatisticsAndPyTorchsMessage) {
  const CompareResult result = compare(bad(), good());
  EXPECT_FALSE(result);
  EXPECT_EQ(result.count, 24);
  EXPECT_EQ(result.mismatched, 1);
  EXPECT_EQ(result.max_abs_diff, 1);
  EXPECT_THAT(result.max_abs_index, ElementsAre(2, 3));
  EXPECT_THAT(result.message, StartsWith("Tensor-likes are not close!\n\nMismatched elements: 1 / 24 (4.2%)\n"
                                         "Greatest absolute difference: 1.0 at index (2, 3) (up to 1e-05 allowed)\n"));
  EXPECT_TRUE(compare(bad(), good(), {.rtol = 1.3e-6, .atol = result.passing_atol}));
}

TEST(Compare, AssertCloseThrowsTheMessageOnlyOnAMismatch) {
  EXPECT_NO_THROW(assert_close(good(), good()));
  EXPECT_THAT([] { assert_close(bad(), good()); }, ThrowsMessage<NotCloseError>(compare(bad(), good()).message));
}

TEST(Compare, NamesTheAttributeThatDiffers) {
  const auto expect_message = [](const at::Tensor& actual, const std::string& name, const std::string& values) {
    const CompareResult result = compare(actual, good(), {.check_stride = true});
    EXPECT_EQ(result.cause, "attributes");
    EXPECT_EQ(result.message, "The values for attribute '" + name + "' do not match: " + values + ".");
  };
  expect_message(good().t(), "shape", "torch.Size([6, 4]) != torch.Size([4, 6])");
  expect_message(quantized(good()), "is_quantized", "True != False");
  expect_message(good().to_sparse(), "layout", "torch.sparse_coo != torch.strided");
  expect_message(good().t().contiguous().t(), "stride()", "(1, 4) != (6, 1)");
  expect_message(good().to(at::kMeta), "device", "meta != cpu");
  expect_message(good().to(at::kBFloat16), "dtype", "torch.bfloat16 != torch.float32");
}

TEST(Compare, WithACheckOffTheValuesDecide) {
  EXPECT_TRUE(compare(good().to(at::kInt), good(), {.check_dtype = false}));
  EXPECT_EQ(compare(bad().to(at::kInt), good(), {.check_dtype = false}).mismatched, 1);
  EXPECT_TRUE(compare(good().to_sparse(), good(), {.check_layout = false}));
  EXPECT_EQ(compare(bad().to_sparse(), good(), {.check_layout = false}).mismatched, 1);
  EXPECT_TRUE(compare(bad().to(at::kMeta), good(), {.check_device = false}));
}

TEST(Compare, ComparesSparseTensorsByComponent) {
  EXPECT_TRUE(compare(good().to_sparse_csc(), good().to_sparse_csc()));
  EXPECT_THAT(compare(bad().to_sparse(), good().to_sparse()).message, StartsWith("Sparse COO values are not close!"));
  EXPECT_THAT(compare(good().flip(1).to_sparse_csr(), good().to_sparse_csr(), {.rtol = 0, .atol = 99}).message,
              StartsWith("Sparse CSR col_indices are not equal!"));
  EXPECT_EQ(compare(good().add(1).to_sparse(), good().to_sparse()).message,
            "The number of specified values in sparse COO tensors does not match: 24 != 23");
}

TEST(Compare, DequantizesQuantizedTensors) {
  EXPECT_TRUE(compare(quantized(good()), at::quantize_per_tensor(good(), 0.5, 0, at::kQUInt8)));
  EXPECT_THAT(compare(quantized(bad()), quantized(good())).message,
              StartsWith("Quantized tensor-likes are not close!"));
}

TEST(Compare, NanIsCloseToNanOnlyOnRequest) {
  const at::Tensor nan = at::full({3}, std::numeric_limits<double>::quiet_NaN());
  EXPECT_FALSE(compare(nan, nan));
  EXPECT_TRUE(compare(nan, nan, {.equal_nan = true}));
}

TEST(Compare, Float8TakesNoTolerance) {
  const at::Tensor tensor = good().to(at::kFloat8_e4m3fn);
  EXPECT_TRUE(compare(tensor, tensor));
  EXPECT_THAT(compare(tensor, tensor, {.rtol = 0.1, .atol = 0}).message, HasSubstr("not supported for bitwise"));
}

TEST(Compare, AnUndefinedTensorIsCloseOnlyToAnother) {
  EXPECT_TRUE(compare({}, {}));
  EXPECT_EQ(compare({}, good()).message, "Only the expected tensor is defined.");
}

TEST(Compare, RefusesALoneOrNegativeTolerance) {
  EXPECT_THAT([] { assert_close(good(), good(), {.rtol = 1}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("no atol")));
  EXPECT_THROW(assert_close(good(), good(), {.rtol = 0, .atol = -1}), std::invalid_argument);
}

// One comparison may fall between two writes, so the test repeats until one overlaps a write.
TEST(Compare, ATensorThatAThreadKeepsWritingIsARace) {
  const at::Tensor expected = at::full({1 << 20}, -1.0);
  const at::Tensor actual = at::ones({1 << 20});
  const std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      actual.narrow(0, 500'000, 1000).add_(1).remainder_(1e6);
    }
  });
  std::string cause;
  for (int attempt = 0; attempt < 10'000 && cause != "race"; ++attempt) {
    cause = compare(actual, expected).cause;
  }
  EXPECT_EQ(cause, "race");
}

TEST(AtenSource, ReadsAPlainTensorInPlace) {
  const at::Tensor tensor = good();
  const auto source = testing::source_of(tensor, at::kFloat);
  EXPECT_EQ(source->read({{0, 0}, {4, 6}}, nullptr), tensor.const_data_ptr());
}

TEST(AtenSource, CopiesOnlyTheBoxOfAnyOtherOnTheCallersThread) {
  const auto source = testing::source_of(good().t(), at::kDouble);
  EXPECT_EQ(source->access(), tensor::TensorSource::Access::kCallerOnly);
  std::vector<double> buffer(5, -1);
  source->read({{1, 2}, {2, 2}}, reinterpret_cast<std::byte*>(buffer.data()));
  EXPECT_THAT(buffer, ElementsAre(13, 19, 14, 20, -1));
}

TEST(IsCloseTo, MatchesAsCompareDecides) {
  EXPECT_THAT(good(), IsCloseTo(good()));
  EXPECT_THAT(bad(), Not(IsCloseTo(good())));
  EXPECT_THAT(bad(), IsCloseTo(good(), {.rtol = 0, .atol = 1}));
}

TEST(IsCloseTo, ExplainsAFailureWithoutPrintingTheElements) {
  const at::Tensor expected = at::arange(100'000, at::kFloat);
  ::testing::TestPartResultArray failures;
  {
    const ::testing::ScopedFakeTestPartResultReporter reporter(&failures);
    EXPECT_THAT(expected.mul(2), IsCloseTo(expected));
  }
  ASSERT_EQ(failures.size(), 1);
  const std::string message = failures.GetTestPartResult(0).message();
  EXPECT_THAT(message, HasSubstr("is close to a Float tensor of shape [100000] on cpu"));
  EXPECT_THAT(message, HasSubstr(compare(expected.mul(2), expected).message));
  EXPECT_LT(message.size(), 2000);
}

}  // namespace
}  // namespace rankwise
