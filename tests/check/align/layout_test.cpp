#include "check/synthetic_job.hpp"

namespace rankwise::check::synthetic {
namespace {

class Layouts : public SyntheticJob {
 protected:
  // Two stages of two layers. `second_from` is the number that the second gives its first layer.
  void make_stages(int second_from) {
    ranks_ = {reference_, reference_};
    for (int step = 0; step < 2; ++step) {
      ranks_[0].at("output", step, "").values = ranks_[1].at("input", step, "").values =
          reference_.at("output", step, "layers.1").values;
    }
    for (const int rank : {0, 1}) {
      std::erase_if(ranks_[rank].entries,
                    [&](const Entry& e) { return !e.name.empty() && (e.name[7] - '0') / 2 != rank; });
    }
    ranks_[1].each("", 0, "layers", [&](Entry& e) { e.name[7] = static_cast<char>(e.name[7] - 2 + second_from); });
  }

  void copy_initial_values(const std::string& from, const std::string& to) {
    for (const char* end : {".weight", ".bias"}) {
      reference_.at("initial", 0, to + end).values = reference_.at("initial", 0, from + end).values;
    }
  }

  // Gives the model's output the samples and four features of each in its first dimension.
  void flatten_outputs(const std::function<void(Values&)>& change) {
    for (RankSpec* spec : {&reference_, &ranks_[0], &ranks_[1]}) {
      Entry& output = spec->at("output", 0, "");
      output.values.shape = {output.values.shape[0] * 4, kWidth / 4};
      output.gradient.reset();
      spec == &reference_ ? void() : change(output.values);
    }
  }
};

TEST_F(Layouts, PlainShardsArePlacedByTheirInitialValues) {
  split(3);
  shard(ranks_, "layers", false);
  EXPECT_EQ(outcome(), "rounding");
  scale_by(2)(ranks_[2].at("gradient", 1, "layers.1.bias"));
  EXPECT_EQ(outcome(), "step 1 backward layers.1.bias scale 2");
}

TEST_F(Layouts, ARankThatHoldsAnothersRowsIsWrongUnderAnyAlignment) {
  shard(ranks_, "layers", false);
  ranks_[1].at("initial", 0, "layers.2.weight").values = ranks_[0].at("initial", 0, "layers.2.weight").values;
  EXPECT_EQ(outcome(), "step 0 init layers.2.weight shard 1");
}

TEST_F(Layouts, AConstantIsPlacedByItsGradientAndElseOnlyGuessed) {
  reference_.at("initial", 0, "layers.1.bias").values = Values::constant({kWidth}, 0);
  const auto split_into = [&](const std::vector<IndexMap>& parts) {
    split();
    for (const int rank : {0, 1}) {
      ranks_[rank].each("", 0, "layers.1.bias", [&](Entry& e) { e.values = e.values.take(0, parts[rank]); });
    }
  };
  split_into({index_range(1, 12, 2), index_range(0, 12, 2)});
  EXPECT_EQ(outcome(), "rounding");
  split_into({index_range(23, 12, -1), index_range(11, 12, -1)});
  EXPECT_EQ(outcome(), "inconclusive");
  EXPECT_THAT(report().reason, HasSubstr("only a guess"));
}

TEST_F(Layouts, RenumberedStagesArePlacedByTheirValues) {
  make_stages(0);
  EXPECT_EQ(outcome(), "identical");
  scale_by(2)(ranks_[1].at("gradient", 0, "layers.0.weight"));
  EXPECT_EQ(outcome(), "step 0 backward layers.2.weight scale 1");
}

TEST_F(Layouts, RenumberedStagesThatStartEqualAreNoReplicas) {
  make_stages(0);
  for (const char* name : {"layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"}) {
    ranks_[1].at("initial", 0, name).values = ranks_[0].at("initial", 0, name).values;
  }
  EXPECT_EQ(outcome(), "step 0 init layers.2.weight values 1");
  ranks_ = {ranks_[0], ranks_[0], ranks_[1], ranks_[1]};
  EXPECT_EQ(outcome(), "step 0 init layers.2.weight values 2,3");
}

TEST_F(Layouts, ANameAndAShapeOutrankValuesThatCoincide) {
  copy_initial_values("layers.1", "layers.2");
  make_stages(2);
  EXPECT_EQ(outcome(), "identical");
  ranks_[1].at("initial", 0, "layers.3.weight").values = reference_.at("initial", 0, "layers.0.weight").values;
  EXPECT_EQ(outcome(), "step 0 init layers.3.weight values 1");
}

TEST_F(Layouts, APlaceholderIsNotTheLayerThatItStandsFor) {
  make_stages(2);
  ranks_[1].insert_before(
      ranks_[1].at("output", 0, "layers.2"),
      {.kind = "output", .name = "layers.0", .values = ranks_[1].at("input", 0, "").values, .type = "Identity"});
  on_all_ranks("gradient", 0, "", scale_by(2));
  EXPECT_EQ(outcome(), "step 0 backward layers.3.weight scale 1");
}

TEST_F(Layouts, AMasterOfOnesAndZerosIsSplitWhereItsGradientFits) {
  Values master = Values::constant({64}, 0);
  std::fill_n(master.data.begin(), 16, 1);
  std::fill_n(master.data.begin() + 32, 16, 1);
  const Values gradient = Values::random({64}, 1);
  reference_.entries.push_back({"initial", 0, "optimizer.0", master, -1});
  reference_.entries.push_back({"gradient", 0, "optimizer.0", gradient, -1});
  split();
  shard(ranks_, "optimizer", false);
  std::swap(ranks_[0].entries.back(), ranks_[1].entries.back());
  EXPECT_EQ(outcome(), "rounding");
}

TEST_F(Layouts, AMergedDimensionIsProvedByValuesThatAreRightUpToAFactor) {
  flatten_outputs([](Values& values) { values = values.times(2); });
  EXPECT_EQ(outcome(), "step 0 forward Net scale 0,1");
}

TEST_F(Layouts, AnOutputThatFitsNoSplitIsNeitherAFaultNorAPass) {
  flatten_outputs([](Values& values) { values = values.with_error(3); });
  EXPECT_EQ(outcome(), "inconclusive");
  EXPECT_THAT(report().reason, HasSubstr("output of Net differs at step 0"));
}

TEST_F(Layouts, AParameterOnNoRankRulesOutAPass) {
  for (RankSpec& rank : ranks_) {
    std::erase_if(rank.entries, [](const Entry& entry) { return entry.name == "layers.1.bias"; });
  }
  EXPECT_EQ(outcome(), "inconclusive");
  EXPECT_NE(why_unchecked("layers.1.bias"), "");
}

TEST_F(Layouts, AnUpdateIsNotBlamedAfterAGradientThatDiffersUnderAGuess) {
  reference_.at("initial", 0, "layers.1.bias").values = Values::constant({kWidth}, 0);
  split();
  shard(ranks_, "layers.1.bias", false);
  on_all_ranks("gradient", 0, "layers.1.bias", add_error(3));
  on_all_ranks("updated", 0, "layers.2.weight", add_error(0.01));
  EXPECT_EQ(outcome(), "inconclusive");
}

TEST_F(Layouts, AMasterThatIsSplitBlockCyclicallyIsPlaced) {
  Values master = Values::random({96}, 2);
  std::fill_n(master.data.begin() + 40, 30, 0);
  reference_.entries.push_back({"initial", 0, "optimizer.0", master, -1});
  reference_.entries.push_back({"gradient", 0, "optimizer.0", Values::random({96}, 1), -1});
  for (const std::int64_t block : {1, 4, 8}) {
    split(3);
    for (const int rank : {0, 1, 2}) {
      IndexMap held = index_range(0, 96);
      std::erase_if(held, [&](std::int64_t index) { return index / block % 3 != rank; });
      ranks_[rank].each("", 0, "optimizer", [&](Entry& entry) { entry.values = entry.values.take(0, held); });
    }
    EXPECT_EQ(outcome(), "rounding");
    scale_by(2)(ranks_[2].entries.back());
    EXPECT_EQ(outcome(), "step 0 backward optimizer.0 scale 2");
  }
}

TEST_F(Layouts, AFlatBufferThatOnlyTheRanksHaveIsFoundInTheModelsWeights) {
  for (RankSpec& rank : ranks_) {
    for (const auto& [kind, step] :
         {std::pair("initial", 0), {"gradient", 0}, {"updated", 0}, {"updated", 1}, {"gradient", 1}}) {
      Values flat = rank.at(kind, step, "layers.0.bias").values;
      std::ranges::copy(rank.at(kind, step, "layers.1.weight").values.data, std::back_inserter(flat.data));
      flat.shape = {std::ssize(flat.data)};
      rank.entries.push_back({kind, step, "optimizer.0", flat, -1});
    }
  }
  EXPECT_EQ(outcome(), "rounding");
  ranks_[1].entries.back().values.data.back() += 1;
  EXPECT_EQ(outcome(), "step 1 backward layers.1.weight replicas 1");
}

TEST_F(Layouts, AWrongTiedWeightIsKnownByItsOtherName) {
  on_all_ranks("", 0, "layers.1.bias", [](Entry& entry) {
    entry.aliases = {std::exchange(entry.name, "shared")};
    entry.values = entry.values.times(2);
  });
  EXPECT_EQ(outcome(), "step 0 init layers.1.bias scale 0,1");
}

TEST_F(Layouts, EqualLayersOfARenumberedStageAreToldApartByTheirGradients) {
  copy_initial_values("layers.2", "layers.3");
  make_stages(0);
  ranks_[1].each("", 0, "layers",
                 [](Entry& e) { e.name[7] = (e.name[7] == '0') == (e.kind == "initial") ? '0' : '1'; });
  EXPECT_EQ(outcome(), "identical");
}

TEST_F(Layouts, AModelThatIsBuiltAgainIsSplitAsTheFirstWas) {
  reference_.insert_before(reference_.at("input", 1, ""),
                           {"initial", 1, "layers.0.weight", reference_.at("updated", 0, "layers.0.weight").values, 1});
  split();
  shard(ranks_, "layers", false);
  on_all_ranks("initial", 1, "", scale_by(2));
  EXPECT_EQ(outcome(), "step 1 init layers.0.weight scale 0,1");
}

TEST_F(Layouts, AVectorsValuesThatRecurByChanceProveNoSplit) {
  Values scale = Values::random({96}, 3);
  std::ranges::for_each(scale.data, [](double& value) { value = std::round(4 * value); });
  reference_.entries.push_back({"initial", 0, "scale", scale});
  split();
  shard(ranks_, "scale", false);
  std::ranges::for_each(ranks_, [](RankSpec& rank) { std::ranges::reverse(rank.entries.back().values.data); });
  EXPECT_EQ(outcome(), "step 0 init scale values 0,1");
}

TEST_F(Layouts, ShardsWithValuesOfTheirOwnAreTakenToRepeatAcrossReplicas) {
  shard(ranks_, "layers.1.weight", false);
  on_all_ranks("initial", 0, "layers.1.weight", add_error(1));
  ranks_ = {ranks_[0], ranks_[1], ranks_[0], ranks_[1]};
  EXPECT_EQ(outcome(), "step 0 init layers.1.weight values 0,1,2,3");
}

TEST_F(Layouts, AnOutputThatFitsAnotherSplitThanTheWeightsBesideItIsNoFault) {
  ranks_ = {ranks_[0], ranks_[0], ranks_[1], ranks_[1]};
  for (const int rank : {0, 1, 2, 3}) {
    ranks_[rank].each("", 0, "layers.3", [&](Entry& entry) {
      entry.values = entry.values.chunk(entry.kind == "output" ? 1 : 0, rank % 2, 2);
    });
    Entry& output = ranks_[rank].at("output", 0, "");
    output.values = output.values.take(1, index_range(rank % 2, kWidth / 2, 2));
    output.gradient.reset();
  }
  EXPECT_EQ(outcome(), "inconclusive");
  EXPECT_THAT(report().reason, HasSubstr("only a guess"));
}

}  // namespace
}  // namespace rankwise::check::synthetic
