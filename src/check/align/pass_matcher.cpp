#include "check/judge/pass_matcher.hpp"

#include <algorithm>
#include <set>

#include "check/judge/tuning.hpp"

namespace rankwise::check {

const Source* in_slot(const std::vector<Source>& sources, const std::string& slot) {
  const auto found = std::ranges::find_if(sources, [&](const Source& source) { return source.event->slot == slot; });
  return found == sources.end() ? nullptr : &*found;
}

bool returns(const Pass& pass, const Source& output) {
  return std::ranges::any_of(pass.calls.back().outputs,
                             [&](const Source& result) { return result.event->hash == output.event->hash; });
}

PassMatcher::PassMatcher(const Comparison& comparison) : comparison_(comparison) {
  const auto is_late = [&](const RankLog& /*log*/, const CallEvent& call) {
    return call.round >= comparison.rounds + (comparison.has_later_calls ? 1 : 0);
  };
  theirs_ = passes_of(*comparison.reference, is_late);
  std::set<std::pair<std::string, std::string>> types;
  for (const Pass& pass : theirs_) {
    std::ranges::for_each(pass.calls,
                          [&](const ModuleCall& call) { types.emplace(call.event->name, call.event->type); });
  }
  // A pipeline stage may put nn.Identity, or the like, in the place of another stage's layer.
  mine_ = passes_of(*comparison.actual, [&](const RankLog& log, const CallEvent& call) {
    const RankLayout& rank = *std::ranges::find(comparison.layout.ranks, &log, &RankLayout::log);
    const Path path{call.model, call.name};
    return is_late(log, call) || (call.returns_input && !rank.has_every_name &&
                                  !types.contains({rank.renames.translate(path).value_or(path).second, call.type}));
  });
  for (const Pass& pass : mine_) {
    for (const Source& output : pass.calls.back().outputs) {
      results_.insert(output.event->hash);
    }
  }
}

int PassMatcher::round_of(const Pass& pass) const { return comparison_.forward_only ? 0 : pass.root().round; }

bool PassMatcher::is_evaluation(const Pass& pass) const {
  return !comparison_.forward_only && (!pass.is_trained() || pass.root().round >= comparison_.rounds);
}

std::vector<SampleGap> PassMatcher::gaps(bool of_evaluations) {
  std::vector<SampleGap> gaps =
      (of_evaluations ? evaluation_tally_ : tally_).gaps(finder_, theirs_, [&](const Pass& pass, int round) {
        return is_evaluation(pass) == of_evaluations && round_of(pass) == round;
      });
  // Ranks may well evaluate other samples than one process does: random ones, more, fewer, or a first few of their own.
  const bool is_unsure = comparison_.actual->seeds_differ() || comparison_.actual->fact("evaluations_left_out") ||
                         comparison_.reference->fact("evaluations_left_out");
  std::erase_if(gaps, [&](const SampleGap& gap) {
    const auto follows_draw = [&](const Pass& pass) {
      return is_evaluation(pass) && round_of(pass) == gap.round && pass.root().follows_draw;
    };
    return of_evaluations &&
           (is_unsure || gap.foreign != gap.unseen || gap.has_mixed_rank || std::ranges::any_of(mine_, follows_draw));
  });
  return gaps;
}

const RankLayout& PassMatcher::layout_of(const Pass& pass) const {
  return *std::ranges::find(comparison_.layout.ranks, pass.log, &RankLayout::log);
}

std::optional<Path> PassMatcher::translate(const Pass& pass, const Path& path) const {
  const RankLayout& rank = layout_of(pass);
  const std::optional<Path> found = path.first < 0 ? path : rank.renames.translate(path);
  return found || !rank.has_every_name ? found : path;
}

// The reference's passes that this one could be a part of, the likeliest first.
std::vector<const Pass*> PassMatcher::relatives(const Pass& pass) const {
  std::vector<Path> paths;
  for (const auto& [path, calls] : pass.by_path) {
    if (const auto translated = translate(pass, path)) {
      paths.push_back(*translated);
    }
  }
  std::vector<const Pass*> found;
  for (const Pass& other : theirs_) {
    if (round_of(other) == round_of(pass) &&
        std::ranges::any_of(paths, [&](const Path& path) { return other.by_path.contains(path); })) {
      found.push_back(&other);
    }
  }
  std::ranges::stable_sort(found, {}, [&](const Pass* other) {
    return std::tuple(other->root().grad != pass.root().grad, other->log->rank != pass.log->rank,
                      other->ordinal != pass.ordinal);
  });
  return found;
}

const ModuleCall* PassMatcher::counterpart(const Pass& pass, size_t index, const Pass& other) const {
  const ModuleCall& call = pass.calls[index];
  const Path path{call.event->model, call.event->name};
  const std::optional<Path> translated = translate(pass, path);
  const auto found = translated ? other.by_path.find(*translated) : other.by_path.end();
  const std::vector<size_t>& turns = pass.by_path.at(path);
  if (found == other.by_path.end() || found->second.size() != turns.size()) {
    return nullptr;
  }
  const ModuleCall& twin = other.calls[found->second[std::ranges::find(turns, index) - turns.begin()]];
  // A stage keeps the names of the model and its containers, but ends earlier.
  const bool ends_alike = call.last_inside && twin.last_inside ? translate(pass, *call.last_inside) == twin.last_inside
                                                               : !twin.last_inside || layout_of(pass).has_every_name;
  const bool is_tail = std::ranges::any_of(call.outputs, [&](const Source& out) { return returns(pass, out); });
  return ends_alike || !is_tail || pass.root().staged ? &twin : nullptr;
}

bool PassMatcher::begins_like(const Pass& pass, const Pass& other) const {
  if (layout_of(pass).has_every_name || pass.root().staged) {
    return translate(pass, {pass.root().model, pass.root().name}) == Path{other.root().model, other.root().name};
  }
  const CallEvent& first = *pass.calls.front().event;
  const CallEvent& theirs = *other.calls.front().event;
  return translate(pass, {first.model, first.name}) == Path{theirs.model, theirs.name};
}

// By the input that tells its samples apart best: token ids rather than a mask.
std::vector<Share> PassMatcher::shares_by_input(const Pass& pass, const std::vector<const Pass*>& others) {
  std::optional<SampleMatch> best;
  const Source* best_input = nullptr;
  std::pair<bool, std::int64_t> best_merit;
  bool has_candidates = false;
  for (const Source& input : pass.inputs) {
    std::vector<Candidate> candidates;
    for (const Pass* other : others) {
      if (const Source* twin = begins_like(pass, *other) ? in_slot(other->inputs, input.event->slot) : nullptr) {
        candidates.push_back({other, *twin});
        has_candidates = true;
      }
    }
    if (auto match = finder_.find(input, candidates)) {
      const bool differs = match->shares.empty() || !match->shares[0].samples.empty();
      const std::pair merit(differs, count_distinct(finder_.hashes(input, match->dim)));
      if (!best || merit > best_merit) {
        best = std::move(match);
        best_input = &input;
        best_merit = merit;
      }
    }
  }
  if (!best) {
    inputs_unaligned_ |= has_candidates;
    return {};
  }
  const bool is_data = !best_input->event->computed && !results_.contains(best_input->event->hash);
  if (is_data) {
    const Pass& like = best->shares.empty() ? *others.front() : *best->shares[0].pass;
    (is_evaluation(pass) ? evaluation_tally_ : tally_)
        .add(round_of(pass), like, best_input->event->slot, pass.log->rank, *best);
  }
  return best->shares;
}

std::vector<Share> PassMatcher::shares_by_output(const Pass& pass, const std::vector<const Pass*>& others) {
  for (size_t index = 0; index < std::min(tuning::kCallsTried, pass.calls.size()); ++index) {
    for (const Source& output : pass.calls[index].outputs) {
      std::vector<Candidate> candidates;
      for (const Pass* other : others) {
        const ModuleCall* twin = counterpart(pass, index, *other);
        if (const Source* source = twin == nullptr ? nullptr : in_slot(twin->outputs, output.event->slot)) {
          candidates.push_back({other, *source});
        }
      }
      // An output that is the same in every pass, such as a position embedding, says nothing about the samples.
      const auto match = finder_.find(output, candidates);
      if (match && !match->shares.empty() && (!match->shares[0].samples.empty() || others.size() == 1)) {
        return match->shares;
      }
    }
  }
  return {};
}

// A mark outside the model has the samples of the round's pass before it, or else of the one after it.
std::vector<Share> PassMatcher::shares_of_mark(const Pass& mark, const std::vector<const Pass*>& others) {
  const auto model_beside = [](const Pass* pass, const std::vector<Pass>& all) {
    const Pass* found = nullptr;
    for (const Pass& other : all) {
      const bool is_beside = other.log == pass->log && other.root().round == pass->root().round;
      found = is_beside && !other.root().mark && (found == nullptr || &other < pass) ? &other : found;
    }
    return found;
  };
  std::vector<Share> shares;
  if (const Pass* model = model_beside(&mark, mine_)) {
    for (Share share : shares_of(*model)) {
      const auto twin =
          std::ranges::find_if(others, [&](const Pass* other) { return model_beside(other, theirs_) == share.pass; });
      if (twin != others.end()) {
        share.pass = *twin;
        shares.push_back(std::move(share));
      }
    }
  }
  if (shares.empty() && !others.empty() && others.front()->ordinal == mark.ordinal) {
    shares.push_back({.pass = others.front()});
  }
  return shares;
}

// A later stage whose input is wrong shows no sample. Stages take microbatches in one order, so the first stage tells.
std::vector<Share> PassMatcher::shares_by_turn(const Pass& pass, const std::vector<const Pass*>& others) {
  std::vector<Share> shares;
  if (others.empty() || begins_like(pass, *others.front())) {
    return shares;
  }
  for (const Pass& first : mine_) {
    if (first.log == pass.log || first.ordinal != pass.ordinal || round_of(first) != round_of(pass) ||
        first.root().mark || !begins_like(first, *others.front())) {
      continue;
    }
    const std::vector<Share>& theirs = shares_of(first);
    if (!shares.empty() && shares != theirs) {
      return {};
    }
    shares = theirs;
  }
  return shares;
}

const std::vector<Share>& PassMatcher::shares_of(const Pass& pass) {
  const auto [place, is_new] = shares_.try_emplace(&pass);
  if (!is_new) {
    return place->second;
  }
  const std::vector<const Pass*> others = relatives(pass);
  std::vector<Share> shares = pass.root().mark ? shares_of_mark(pass, others) : shares_by_input(pass, others);
  shares = shares.empty() ? shares_by_output(pass, others) : shares;
  return place->second = shares.empty() ? shares_by_turn(pass, others) : shares;
}

}  // namespace rankwise::check
