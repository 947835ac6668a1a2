#include "rankwise/dtensor.hpp"
#include "runtime/trainer/expectations.hpp"

namespace rankwise {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

RANKWISE_TEST(Mesh, LaysOutRanksWithTheLastDimensionFastest, 6) {
  const Mesh mesh(join(), {{"stage", -1}, {"one", 1}, {"tp", 2}}, {.microbatches = 1, .blocks = 2, .threads = 1});
  EXPECT_EQ(mesh.size("stage"), 3);
  EXPECT_EQ(mesh.rank("stage"), rank() / 2);
  EXPECT_EQ(mesh.rank("tp"), rank() % 2);
  EXPECT_EQ(mesh.size("dp"), 1);
  std::vector ranks{at::full({1}, rank())};
  mesh.group("stage")->allreduce(ranks)->wait();
  EXPECT_EQ(ranks.front().item<int>(), rank() % 2 == 0 ? 0 + 2 + 4 : 1 + 3 + 5);
  EXPECT_TRUE(mesh.caveats().empty());
  EXPECT_THAT([&] { return mesh.group("ep"); }, Refuses("no dimension \"ep\".*stage=3 x one=1 x tp=2"));
}

RANKWISE_TEST(Mesh, RefusesWhatCannotWorkAndSaysWhatMayChangeBits, 2) {
  const Group world = join();
  const auto making = [&](const std::vector<Mesh::Dimension>& dimensions, MeshOptions options = {}) {
    return [=] { return Mesh(world, dimensions, options); };
  };
  EXPECT_THAT(making({{"dp", 2}, {"fsdp", 1}, {"tp", 3}}), Refuses("need 6 ranks.* are 2.*dp=2 x fsdp=1 x tp=3"));
  EXPECT_THAT(making({{"dp", -1}, {"tp", 3}}), Refuses("a multiple of 3 ranks"));
  EXPECT_THAT(making({{"dp", -1}, {"tp", -1}}), Refuses("must be positive"));
  EXPECT_THAT(making({{"dp", 2}, {"dp", 1}}), Refuses("two dimensions"));
  EXPECT_THAT(making({{"dp", 2}}, {.microbatches = 3}), Refuses("multiple of dp x fsdp = 2.*microbatches=3"));
  EXPECT_THAT(making({{"tp", 2}}, {.blocks = 3}), Refuses("multiple of tp = 2.*blocks=3"));
  EXPECT_THAT(making({{rank() == 0 ? "dp" : "tp", 2}}), Refuses("rank 0 has .dp=2.* rank 1 has .tp=2"));

  EXPECT_THAT(Mesh(world, {{"tp", 2}}).caveats(),
              ElementsAre(HasSubstr("microbatches"), HasSubstr("blocks"), HasSubstr("threads")));
  EXPECT_THAT(Mesh({{"dp", world}}, {.microbatches = 2, .threads = 1 + rank()}).caveats(),
              ElementsAre(HasSubstr("with 2 threads")));
}

/// Cuts as `torch.chunk` does, with empty chunks for the ranks that are left over.
at::Tensor chunk_of(const at::Tensor& tensor, const DTensor::Placement& placement, const Group& group) {
  const auto* shard = std::get_if<Shard>(&placement);
  if (shard == nullptr) {
    return tensor;
  }
  const std::vector<at::Tensor> chunks = tensor.chunk(group->getSize(), shard->dim);
  return group->getRank() < std::ssize(chunks) ? chunks[group->getRank()] : tensor.narrow(shard->dim, 0, 0);
}

RANKWISE_TEST(DTensor, GoesFromEveryPlacementToEveryOther, 1, 4, 6) {
  const Mesh mesh(join(), {{"outer", -1}, {"inner", std::min(2, world_size())}});
  const std::vector<DTensor::Placement> kinds{Replicate{}, Shard{0}, Shard{-1}, Partial{}};
  std::vector<std::vector<DTensor::Placement>> all;
  for (const auto& outer : kinds) {
    std::ranges::for_each(kinds, [&](const auto& inner) { all.push_back({outer, inner}); });
  }
  const at::Tensor whole = at::arange(14.0).view({2, 7});
  for (const auto& from : all) {
    const DTensor start = DTensor::distribute(rank() == 0 ? whole : at::zeros_like(whole), mesh, from);
    for (const auto& to : all) {
      const DTensor end = start.redistribute(to);
      EXPECT_TRUE(at::equal(end.gather(), whole));
      if (std::ranges::count(to, DTensor::Placement(Partial{})) == 0) {
        const at::Tensor outer = chunk_of(whole, to[0], mesh.group("outer"));
        EXPECT_TRUE(at::equal(end.local(), chunk_of(outer, to[1], mesh.group("inner"))));
      }
    }
  }
  const DTensor partial(at::full({5}, rank() + 1), mesh, {Partial{}, Partial{}}, {5});
  EXPECT_TRUE(at::equal(partial.redistribute({Shard{0}, Shard{0}}).gather(),
                        at::full({5}, world_size() * (world_size() + 1) / 2)));
  EXPECT_THAT([&] { return partial.redistribute({Shard{1}, Partial{}}); }, Refuses("cannot shard dimension 1"));
  EXPECT_THAT([&] { return partial.redistribute({Partial{}}); }, Refuses("expected 2 placements"));
  EXPECT_THAT([&] { return DTensor(whole, mesh, {Replicate{}, Replicate{}}, {3}); }, Refuses("has shape .3., got"));
}

TEST(Sampler, DealsEveryExampleOncePerEpochInANewOrder) {
  const Mesh mesh(join(), {}, {.microbatches = 2});
  Sampler sampler(10, 3, mesh);
  std::vector<at::Tensor> dealt(10);
  for (int i = 9; i >= 0; --i) {
    dealt[i] = sampler(i / 2, i % 2);
  }
  const at::Tensor epochs = at::cat(dealt).view({3, 10});
  EXPECT_TRUE(at::equal(std::get<0>(epochs.sort(1)), at::arange(10).expand({3, 10})));
  EXPECT_FALSE(at::equal(epochs[0], epochs[1]));
  EXPECT_TRUE(at::equal(Sampler(10, 3, mesh)(1, 1), dealt[3]));
  EXPECT_FALSE(at::equal(Sampler(10, 10, Mesh(join(), {}, {.seed = 1}))(0, 0), epochs[0]));
  EXPECT_TRUE(at::equal(Sampler(2, 3, mesh, false)(0, 1), at::tensor({1L, 0L, 1L})));
  EXPECT_THAT([&] { return sampler(0, 2); }, Refuses("no microbatch 2"));
}

}  // namespace
}  // namespace rankwise
