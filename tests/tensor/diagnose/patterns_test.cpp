#include <gmock/gmock.h>

#include <functional>
#include <limits>

#include "tensor/tensors.hpp"

namespace rankwise::tensor::diagnose_test {
namespace {

using enum DType;
using std::int64_t;
using testing::HasSubstr;
using testing::StartsWith;

/// The wrong value, given the right tensor and an index.
using Fault = std::function<double(const Values&, int64_t)>;

std::string cause(DType dtype, const Shape& shape, const Values& actual, const Values& expected,
                  const std::optional<Tolerance>& tolerance = std::nullopt) {
  return line_of(explain(dtype, shape, actual, expected, tolerance), "cause");
}

Values faulty(const Values& values, const Fault& fault) {
  return changed(values, [&](double, int64_t i) { return fault(values, i); });
}

/// Expects the cause in each floating dtype, with and without rounding noise added.
void expect_cause(const Shape& shape, const std::string& start, const Fault& fault) {
  const Values expected = normal(numel_of(shape), 7);
  const Values actual = faulty(expected, fault);
  for (const DType dtype : {kF64, kF32, kF16, kBF16}) {
    for (const double noise : {0.0, unit_roundoff(dtype)}) {
      EXPECT_THAT(cause(dtype, shape, with_noise(actual, noise), expected), StartsWith(start))
          << name_of(dtype) << ", noise " << noise << ", shape " << testing::PrintToString(shape);
    }
  }
}

std::string with_wrong_elements(const Shape& shape, const std::function<bool(int64_t)>& is_wrong) {
  const Values expected = normal(numel_of(shape), 1);
  const Values other = normal(numel_of(shape), 2);
  return explain(kF32, shape, changed(expected, [&](double x, int64_t i) { return is_wrong(i) ? other[i] : x; }),
                 expected);
}

TEST(DiagnosedRegion, NamesTheShardsThatAreWrong) {
  const std::string columns = with_wrong_elements({10, 16}, [](int64_t i) { return i % 16 >= 8; });
  EXPECT_EQ(line_of(columns, "where"), "columns 8-15 (shard 1 of 2, or shards 2 and 3 of 4)");
  EXPECT_EQ(line_of(columns, "cause"), "shard: the error is confined to shard 1 of 2 along dimension 1");
  EXPECT_EQ(line_of(with_wrong_elements({10, 16}, [](int64_t i) { return i / 16 == 9; }), "where"),
            "row 9 (shard 3 of 4)");
  EXPECT_EQ(line_of(with_wrong_elements({4, 16, 5}, [](int64_t i) { return i / 5 % 8 >= 4; }), "where"),
            "dimension 1, positions 4-7, 12-15 (shards 1 and 3 of 4)");
  EXPECT_THAT(line_of(with_wrong_elements({150000}, [](int64_t i) { return i / 50000 == 1; }), "where"),
              StartsWith("elements 50000-99999 (shard 1 of 3"));
  expect_cause({64, 64}, "shard: the error is confined to shard 2 of 4 along dimension 1",
               [](const Values& x, int64_t i) { return i % 64 / 16 == 2 ? std::sin(i) : x[i]; });
}

TEST(DiagnosedRegion, NamesNoShardOffItsBordersOrMostlyRight) {
  const std::string off = with_wrong_elements({10, 16}, [](int64_t i) { return i % 16 >= 7 && i % 16 <= 10; });
  EXPECT_EQ(line_of(off, "where"), "columns 7-10");
  EXPECT_THAT(line_of(off, "cause"), StartsWith("values"));
  EXPECT_EQ(line_of(with_wrong_elements({70, 16}, [](int64_t i) { return i % 16 >= 8 && i % 5 == 0; }), "where"),
            "columns 8-15; 20% of the elements there");
}

TEST(DiagnosedRegion, DescribesStridesSingleElementsAndScatter) {
  EXPECT_EQ(line_of(with_wrong_elements({10, 32}, [](int64_t i) { return i % 2 == 1; }), "where"),
            "columns 1, 3 and so on, every 2");
  EXPECT_THAT(line_of(with_wrong_elements({10, 16}, [](int64_t i) { return i == 35; }), "where"),
              StartsWith("one element, at (2, 3)"));
  EXPECT_EQ(line_of(with_wrong_elements({10, 16}, [](int64_t i) { return i == 35 || i == 70; }), "where"),
            "at (2, 3), (4, 6)");
  const Values draws = normal(10000, 3);
  EXPECT_THAT(line_of(with_wrong_elements({100, 100}, [&](int64_t i) { return draws[i] > 2.5; }), "where"),
              StartsWith("scattered"));
}

TEST(DiagnosedFactor, IsFoundEverywhereOrOnOneShard) {
  for (const auto& [factor, text] :
       {std::pair{2.0, "2"}, {0.25, "1/4"}, {-1.0, "-1"}, {1.5, "1.5"}, {1 / 3.0, "1/3"}}) {
    const std::string start = std::string("scale: actual is ") + text + " times expected";
    const double by = factor;
    expect_cause({10, 16}, start, [&](const Values& x, int64_t i) { return by * x[i]; });
    expect_cause({64, 64}, start, [&](const Values& x, int64_t i) { return i / 1024 == 1 ? by * x[i] : x[i]; });
  }
  EXPECT_EQ(cause(kI64, {3}, {2, 4, 6}, {1, 2, 3}), "scale: actual is 2 times expected");
  EXPECT_EQ(cause(kC64, {3}, {2, 4, 6, -2, 1, 8}, {1, 2, 3, -1, 0.5, 4}), "scale: actual is 2 times expected");
}

TEST(DiagnosedFactor, IsToldFromAnOffset) {
  expect_cause({32, 32}, "offset: actual is expected plus 0.5", [](const Values& x, int64_t i) { return x[i] + 0.5; });
  expect_cause({32, 32}, "offset: actual is expected minus 3",
               [](const Values& x, int64_t i) { return i < 512 ? x[i] - 3 : x[i]; });
  EXPECT_EQ(cause(kF32, {8}, Values(8, 2), Values(8, 1)), "values: actual is 2.0 where 1.0 is expected");
}

TEST(DiagnosedFactor, NeedsMoreThanAFewElementsOrOneHugeOne) {
  EXPECT_THAT(cause(kF32, {4}, {2, 4, 3, 4}, {1, 2, 3, 4}), StartsWith("values"));
  EXPECT_THAT(cause(kF32, {4}, {0, 0, 0, 4}, {1, 2, 3, 4}), StartsWith("values"));
  Values actual = normal(100, 1);
  Values expected = normal(100, 2);
  actual[5] = 2e6;
  expected[5] = 1e6;
  EXPECT_THAT(cause(kF32, {100}, actual, expected), StartsWith("values"));
}

TEST(DiagnosedTranspose, IsFoundInMatricesBatchesAndBuffers) {
  for (const int64_t n : {4, 16, 136}) {
    expect_cause({n, n}, "transpose: actual is expected transposed",
                 [&](const Values& x, int64_t i) { return x[(i % n * n) + (i / n)]; });
  }
  expect_cause({6, 5, 6}, "transpose: actual is expected with dimensions 0 and 2 transposed",
               [](const Values& x, int64_t i) { return x[(i % 6 * 30) + (i / 6 % 5 * 6) + (i / 30)]; });
  expect_cause({10, 16}, "transpose: actual is expected transposed, then reshaped",
               [](const Values& x, int64_t i) { return x[(i % 10 * 16) + (i / 10)]; });
  expect_cause({10, 16}, "transpose: expected is actual transposed, then reshaped",
               [](const Values& x, int64_t i) { return x[(i % 16 * 10) + (i / 16)]; });
  const auto mask = [](int64_t gap) {
    return changed(Values(400), [&](double, int64_t i) { return i % 20 >= (i / 20) + gap; });
  };
  const Values lower = changed(mask(1), [](double x, int64_t) { return 1 - x; });
  EXPECT_THAT(cause(kBool, {20, 20}, mask(0), lower), StartsWith("transpose"));
  EXPECT_THAT(cause(kBool, {20, 20}, mask(1), lower), StartsWith("values"));
}

TEST(DiagnosedBlocks, AreFoundSwappedRotatedOrRepeated) {
  const auto blocks = [](int64_t step, const Shape& from) {
    return [=](const Values& x, int64_t i) { return x[i + ((from[i / step % 4] - (i / step % 4)) * step)]; };
  };
  expect_cause({16, 10}, "permutation: block 1 of 4 along dimension 0 holds expected's block 2: the two are swapped",
               blocks(40, {0, 2, 1, 3}));
  expect_cause({80, 256}, "permutation: block 0 of 4 along dimension 1 holds expected's block 3: all are rotated by 1",
               blocks(64, {3, 0, 1, 2}));
  expect_cause({3, 16, 5},
               "permutation: block 1 of 4 along dimension 1 holds expected's block 0: 3 are copies of others",
               blocks(20, {0, 0, 0, 0}));
  expect_cause({256}, "permutation: block 3 of 4 along dimension 0 holds expected's block 1", blocks(64, {0, 1, 2, 1}));
  expect_cause({100, 8}, "permutation: actual is expected rolled by 1 along dimension 0",
               [](const Values& x, int64_t i) { return x[(i + 792) % 800]; });
  expect_cause({10, 16}, "permutation: actual holds expected's 4 shards of dimension 1 one after another",
               [](const Values& x, int64_t i) { return x[(i % 40 / 4 * 16) + (i / 40 * 4) + (i % 4)]; });
}

TEST(DiagnosedBlocks, AreNoLargerThanWhatMoved) {
  const Values expected = normal(800, 1);
  const Values actual =
      faulty(expected, [](const Values& x, int64_t i) { return i / 8 % 50 == 3 ? x[(i + 400) % 800] : x[i]; });
  EXPECT_THAT(cause(kF32, {100, 8}, actual, expected),
              HasSubstr("position 3 of 100 along dimension 0 holds expected's position 53"));
}

TEST(DiagnosedZeros, AreFoundOnEitherSide) {
  const Values values = normal(160, 1);
  const Values holed = changed(values, [](double x, int64_t i) { return i < 16 ? 0 : x; });
  EXPECT_EQ(cause(kF32, {10, 16}, Values(160), values), "zeros: actual is all zeros");
  EXPECT_EQ(cause(kBF16, {10, 16}, holed, values), "zeros: actual is zero in all 16 wrong elements");
  EXPECT_EQ(cause(kF32, {10, 16}, values, holed), "zeros: expected is zero in all 16 wrong elements");
  EXPECT_THAT(cause(kBool, {4}, {0, 0, 1, 1}, {1, 1, 1, 1}), StartsWith("values"));
}

TEST(DiagnosedNonFinite, NamesTheSideAndSaysWhenEqualNanPasses) {
  const double nan = std::numeric_limits<double>::quiet_NaN();
  const double inf = std::numeric_limits<double>::infinity();
  EXPECT_EQ(cause(kF32, {3}, {nan, nan, 1}, {1, 2, inf}),
            "non_finite: only actual is NaN in 2 elements; only expected is infinite in 1 element");
  EXPECT_EQ(line_of(explain(kF32, {2}, {nan, 1}, {nan, 1}), "passes"), "with equal_nan=True");
  EXPECT_EQ(line_of(explain(kF32, {2}, {nan, 1}, {nan, 2}), "passes"), "");
  EXPECT_THAT(cause(kF32, {2}, {-inf, 1}, {-inf, 2}), StartsWith("values"));
}

TEST(DiagnosedPrecision, IsFoundOnEitherSide) {
  const Values values = normal(1000, 1);
  const auto through = [](DType dtype, const Values& x) {
    return changed(x, [&](double v, int64_t) { return round_to(dtype, v); });
  };
  EXPECT_THAT(cause(kF32, {1000}, through(kBF16, values), values),
              StartsWith("precision: actual is expected rounded to bfloat16"));
  EXPECT_THAT(cause(kF32, {1000}, values, through(kF16, values)),
              StartsWith("precision: expected is actual rounded to float16"));
  EXPECT_THAT(cause(kF64, {1000}, through(kF32, values), values, Tolerance{}), HasSubstr("rounded to float32"));
  EXPECT_THAT(cause(kF32, {1000}, through(kBF16, with_noise(values, 0.004)), values),
              HasSubstr("only the 8 significant bits of bfloat16"));
  const auto huge = [](const Values& x) { return changed(x, [](double v, int64_t) { return v * 0x1p30; }); };
  EXPECT_THAT(cause(kF32, {1000}, huge(through(kF16, values)), huge(values)), HasSubstr("bits of TF32"));
  EXPECT_THAT(cause(kF32, {1000}, with_noise(values, 0.003), values),
              HasSubstr("consistent with a step computed in bfloat16"));
  EXPECT_THAT(cause(kF32, {1000}, through(kBF16, with_noise(values, 0.3)), values), StartsWith("values"));
}

TEST(DiagnosedRounding, IsOnlyEverConsistentWithTheError) {
  for (const DType dtype : {kF64, kF32, kF16, kBF16}) {
    for (unsigned seed = 0; seed < 30; ++seed) {
      const Values values = normal(256, seed);
      const double noise = unit_roundoff(dtype) * (1 + (seed % 2));
      const std::string message =
          explain(dtype, {16, 16}, with_noise(values, noise), values, Tolerance{.atol = noise * (seed % 3)});
      EXPECT_THAT(line_of(message, "cause"), StartsWith("rounding: the error is consistent with rounding")) << message;
      EXPECT_THAT(line_of(message, "advice"), HasSubstr("rankwise check"));
    }
  }
}

TEST(DiagnosedRounding, IsNotSaidOfALocalErrorOrOfIntegers) {
  Values values = normal(40000, 1);
  Values actual = values;
  actual[77] += 0.1;
  EXPECT_THAT(cause(kBF16, {200, 200}, actual, values), StartsWith("values"));
  actual = with_noise(values, 0.001);
  actual[77] += 1;
  EXPECT_THAT(cause(kBF16, {200, 200}, actual, values), StartsWith("values"));
  actual[0] = values[0] = -1e9;
  EXPECT_THAT(cause(kF32, {200, 200}, actual, values), StartsWith("values"));
  EXPECT_THAT(cause(kI64, {2}, {1e15, 7}, {1e15 + 1, 7}), StartsWith("values"));
}

TEST(DiagnosedValues, IsAllThatUnrelatedTensorsGet) {
  const std::vector<std::pair<DType, Fault>> kinds{
      {kF32, [](const Values& x, int64_t i) { return x[i]; }},
      {kBF16, [](const Values& x, int64_t i) { return x[i]; }},
      {kF32, [](const Values& x, int64_t i) { return 1000 + x[i]; }},
      {kF32, [](const Values& x, int64_t i) { return std::exp(4 * x[i]); }},
      {kF16, [](const Values& x, int64_t i) { return std::max(x[i], 0.0); }},
      {kI64, [](const Values& x, int64_t i) { return std::round(3 * x[i]); }},
      {kBool, [](const Values& x, int64_t i) { return x[i] > 0; }},
      {kF32, [](const Values& x, int64_t i) { return i % 4 == static_cast<int64_t>(1e6 * std::abs(x[i / 4])) % 4; }}};
  for (size_t kind = 0; kind < kinds.size(); ++kind) {
    for (const Shape& shape : {Shape{5, 4}, {40}, {8, 8}, {4, 4, 12}}) {
      for (unsigned seed = 0; seed < 80; seed += 2) {
        const auto make = [&](unsigned from) { return faulty(normal(numel_of(shape), from), kinds[kind].second); };
        EXPECT_THAT(cause(kinds[kind].first, shape, make(seed), make(seed + 1)), StartsWith("values"))
            << "kind " << kind << ", seed " << seed << ", shape " << testing::PrintToString(shape);
      }
    }
  }
}

}  // namespace
}  // namespace rankwise::tensor::diagnose_test
