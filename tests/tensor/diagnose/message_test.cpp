#include <gmock/gmock.h>

#include <array>
#include <limits>

#include "tensor/tensors.hpp"

// The opening lines in these tests are torch.testing.assert_close's own output for the same tensors.
namespace rankwise::tensor::diagnose_test {
namespace {

using enum DType;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr double kInf = std::numeric_limits<double>::infinity();

std::string opening(const std::string& message) { return message.substr(0, message.find("\n\n  cause ")); }

TEST(MismatchMessage, OpensAsPyTorchDoesForFloats) {
  EXPECT_EQ(opening(explain(kF32, {3}, {1, 2, 3}, {1, 4, 5})),
            "Tensor-likes are not close!\n\nMismatched elements: 2 / 3 (66.7%)\n"
            "Greatest absolute difference: 2.0 at index (1,) (up to 1e-05 allowed)\n"
            "Greatest relative difference: 0.5 at index (1,) (up to 1.3e-06 allowed)");
  EXPECT_EQ(opening(explain(kBF16, {2}, {1, 2}, {1, 3})),
            "Tensor-likes are not close!\n\nMismatched elements: 1 / 2 (50.0%)\n"
            "Greatest absolute difference: 1.0 at index (1,) (up to 1e-05 allowed)\n"
            "Greatest relative difference: 0.333984375 at index (1,) (up to 0.016 allowed)");
  EXPECT_EQ(opening(explain(kF32, {2, 2}, {1, 2, std::nan(""), 4}, {1, 2, 3, 4}, Tolerance{})),
            "Tensor-likes are not equal!\n\nMismatched elements: 1 / 4 (25.0%)\n"
            "Greatest absolute difference: nan at index (1, 0)\nGreatest relative difference: nan at index (1, 0)");
}

TEST(MismatchMessage, OpensAsPyTorchDoesForIntegersAndBools) {
  const std::array<std::int64_t, 2> actual{1, (std::int64_t{1} << 62) + 1};
  const std::array<std::int64_t, 2> expected{1, 3};
  EXPECT_EQ(opening(explain_bytes(kI64, {2}, actual.data(), expected.data(), {})),
            "Tensor-likes are not equal!\n\nMismatched elements: 1 / 2 (50.0%)\n"
            "Greatest absolute difference: 4611686018427387902 at index (1,)\n"
            "Greatest relative difference: 1.5372287186221138e+18 at index (1,)");
  EXPECT_EQ(opening(explain(kBool, {2}, {1, 0}, {0, 0})),
            "Tensor-likes are not equal!\n\nMismatched elements: 1 / 2 (50.0%)\n"
            "Greatest absolute difference: 1 at index (0,)\nGreatest relative difference: inf at index (0,)");
}

TEST(MismatchMessage, OpensAsPyTorchDoesForFloat8) {
  const std::array<std::uint8_t, 2> one_two{0x38, 0x40};
  const std::array<std::uint8_t, 2> one_three{0x38, 0x44};
  EXPECT_EQ(opening(explain_bytes(kF8E4M3, {2}, one_two.data(), one_three.data(), {})),
            "Tensor-likes are not 'equal'!\n\nMismatched elements: 1 / 2 (50.0%)\n"
            "The first mismatched element is at index (1,).");
  EXPECT_EQ(opening(explain_bytes(kF8E4M3, {}, one_two.data(), &one_three[1], {})),
            "Scalars are not equal!\n\nExpected 3.0 but got 1.0.\nAbsolute difference: 2.0\n"
            "Relative difference: 0.6666666666666666");
}

TEST(MismatchMessage, OpensAsPyTorchDoesForScalars) {
  EXPECT_EQ(opening(explain(kF32, {}, {0.1}, {1e16})),
            "Scalars are not close!\n\nExpected 1.0000000272564224e+16 but got 0.10000000149011612.\n"
            "Absolute difference: 1.0000000272564224e+16 (up to 1e-05 allowed)\n"
            "Relative difference: 1.0 (up to 1.3e-06 allowed)");
  EXPECT_EQ(opening(explain(kF32, {}, {kInf}, {-kInf})),
            "Scalars are not close!\n\nExpected -inf but got inf.\nAbsolute difference: inf (up to 1e-05 allowed)\n"
            "Relative difference: nan (up to 1.3e-06 allowed)");
  EXPECT_EQ(opening(explain(kBool, {}, {1}, {0})),
            "Scalars are not equal!\n\nExpected False but got True.\nAbsolute difference: 1\nRelative difference: inf");
  EXPECT_EQ(opening(explain(kC64, {}, {0, 2}, {1.5, -1})),
            "Scalars are not close!\n\nExpected (1.5-1j) but got 2j.\n"
            "Absolute difference: 3.3541019662496847 (up to 1e-05 allowed)\n"
            "Relative difference: 1.860521018838127 (up to 1.3e-06 allowed)");
  const std::int64_t least = std::numeric_limits<std::int64_t>::min();
  const std::int64_t most = std::numeric_limits<std::int64_t>::max();
  EXPECT_EQ(opening(explain_bytes(kI64, {}, &least, &most, {})),
            "Scalars are not equal!\n\nExpected 9223372036854775807 but got -9223372036854775808.\n"
            "Absolute difference: 18446744073709551615\nRelative difference: 2.0");
}

TEST(MismatchMessage, TakesTheCallersIdentifierAndSpellingOfTolerances) {
  const auto actual = encode(kF32, {1, 2});
  const auto expected = encode(kF32, {1, 0});
  const Tolerance tolerance{.rtol = 0, .atol = 1};
  const Diagnosis found =
      diagnose(StridedSource({kF32, {2}, actual.data()}), StridedSource({kF32, {2}, expected.data()}), tolerance);
  EXPECT_EQ(opening(describe_mismatch(found, kF32, {2}, tolerance, "Sparse COO values", "0", "1")),
            "Sparse COO values are not close!\n\nMismatched elements: 1 / 2 (50.0%)\n"
            "Greatest absolute difference: 2.0 at index (1,) (up to 1 allowed)\n"
            "Greatest relative difference: inf at index (1,) (up to 0 allowed)");
}

TEST(MismatchMessage, AlignsTheDiagnosisBelowABlankLine) {
  const Values expected = changed(Values(64), [](double, std::int64_t i) { return static_cast<double>(i + 1); });
  const Values actual = changed(expected, [](double value, std::int64_t i) { return i % 16 < 8 ? value : 2 * value; });
  EXPECT_THAT(explain(kF32, {4, 16}, actual, expected),
              testing::EndsWith("allowed)\n\n"
                                "  cause     scale: actual is 2 times expected in the wrong elements\n"
                                "  where     columns 8-15 (shard 1 of 2, or shards 2 and 3 of 4)\n"
                                "  size      error 0.77 of the tensor's norm, or 1.3e7 rounding units of float32\n"
                                "  passes    only with atol=64 or rtol=1, the other as it is"));
}

TEST(MismatchMessage, OffersShortTolerancesThatPass) {
  for (const DType dtype : {kF64, kF32, kF16, kBF16}) {
    for (unsigned seed = 0; seed < 20; ++seed) {
      const Values values = changed(normal(50, seed), [](double value, std::int64_t) { return value + 8; });
      const auto left = encode(dtype, with_noise(values, 0.5));
      const auto right = encode(dtype, values);
      const StridedSource actual({dtype, {50}, left.data()});
      const StridedSource expected({dtype, {50}, right.data()});
      const Tolerance given = default_tolerance(dtype);
      const Diagnosis found = diagnose(actual, expected, given);
      const auto passes = [&](double rtol, double atol) {
        return find_mismatch(actual, expected, {rtol, atol}).close();
      };
      EXPECT_TRUE(passes(given.rtol, found.passing_atol.value()));
      EXPECT_TRUE(passes(found.passing_rtol.value(), given.atol));
      EXPECT_FALSE(passes(given.rtol, 0.85 * found.passing_atol.value()));
      EXPECT_FALSE(passes(0.85 * found.passing_rtol.value(), given.atol));
    }
  }
}

TEST(MismatchMessage, ClaimsNoPatternInATensorThatChanged) {
  const Values values = normal(64, 1);
  const ChangingSource expected({64}, values, values, 0);
  // The first read finds that the tensors differ, and the second measures the difference.
  const Diagnosis found = diagnose(ChangingSource({64}, Values(64), values, 2), expected, {});
  const std::string message = describe_mismatch(found, kF32, {64}, {});
  EXPECT_THAT(message, HasSubstr("Mismatched elements: 64 / 64"));
  EXPECT_THAT(line_of(message, "cause"), StartsWith("race: actual changed while it was compared"));
  EXPECT_THAT(message, Not(HasSubstr("zero")));
  EXPECT_EQ(diagnose(ChangingSource({64}, Values(64), Values(64), 1), expected, {}).cause, report::Cause::kZeros);
}

TEST(MismatchMessage, NeverCountsZeroMismatchedElements) {
  const Values values = normal(64, 1);
  const ChangingSource expected({64}, values, values, 0);
  const Diagnosis found = diagnose(ChangingSource({64}, Values(64), values, 1), expected, {});
  EXPECT_THAT(describe_mismatch(found, kF32, {64}, {}),
              StartsWith("Tensor-likes are not equal!\n\n  cause     race: "));
  EXPECT_EQ(diagnose(expected, expected, {}, true).cause, report::Cause::kNone);
}

TEST(MismatchMessage, CostsABoundedNumberOfReads) {
  const Shape shape{8, 8, 8, 8, 8, 8};
  const Values left = normal(numel_of(shape), 1);
  const Values right = normal(numel_of(shape), 2);
  const ChangingSource actual(shape, left, left, 0);
  const ChangingSource expected(shape, right, right, 0);
  EXPECT_EQ(diagnose(actual, expected, {}).cause, report::Cause::kValues);
  EXPECT_LT(actual.reads + expected.reads, 500);
}

}  // namespace
}  // namespace rankwise::tensor::diagnose_test
