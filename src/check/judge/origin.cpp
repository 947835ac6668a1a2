#include "check/judge/origin.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "check/judge/cause.hpp"
#include "check/judge/tuning.hpp"

namespace rankwise::check {
namespace {

bool is_aligned(const Target& target) { return target.alignment != Alignment::kGuessed && !target.per_batch; }

bool is_suspect(const Judged& judged) {
  return judged.target->call != nullptr && is_aligned(*judged.target) && judged.is_wrong();
}

double relative_error(const Target& target) {
  return target.total.non_finite > 0 ? HUGE_VAL : relative(std::sqrt(target.total.error2), target);
}

// Follows an error through the reference's calls.
class Flow {
 public:
  explicit Flow(const Round& round) {
    for (const Judged* judged : round) {
      const Target& target = *judged->target;
      if (target.phase != report::Phase::kForward) {
        continue;
      }
      const auto [place, is_new] = logs_.try_emplace(target.log);
      Calls& calls = place->second;
      for (auto call = target.log->calls.begin(); is_new && call != target.log->calls.end(); ++call) {
        if (call->round == target.call->round) {
          calls[call->id].parent = call->parent;
          std::ranges::for_each(call->sources, [&](int source) { calls[source].consumers.push_back(call->id); });
        }
      }
      if (is_aligned(target) && tensor::is_floating(target.expected.dtype())) {
        Node& node = calls[target.call->id];
        node.ratio = std::max(node.ratio, judged->ratio);
        node.error = std::max(node.error, relative_error(target));
      }
    }
  }

  /// Whether its error reaches the end of its pass, through no call that shows it to be gone.
  bool lives_on(const Target& target) {
    Calls& calls = logs_[target.log];
    // A penalty that the model puts aside goes straight to the loss.
    if (calls[target.call->id].consumers.empty() && output_gradient(*target.log, *target.expected.terms[0].event)) {
      return true;
    }
    const double error = relative_error(target);
    std::vector<int> pending{target.call->id};
    std::set<int> seen;
    while (!pending.empty()) {
      const Node& node = calls[pending.back()];
      pending.pop_back();
      if (node.parent < 0) {
        return true;
      }
      // With no graph, as under no_grad, all that is known to depend on a call is its parent.
      for (const int next : node.consumers.empty() ? std::vector{node.parent} : node.consumers) {
        if (!calls[next].clears(error) && seen.insert(next).second) {
          pending.push_back(next);
        }
      }
    }
    return false;
  }

 private:
  struct Node {
    int parent = -1;
    std::vector<int> consumers;
    double ratio = -1;  // Of its worst output. Negative if none was compared.
    double error = 0;

    /// Whether it is right although it was computed from a tensor with the relative error `earlier`.
    [[nodiscard]] bool clears(double earlier) const {
      return ratio >= 0 && ratio < tuning::kClean &&
             (earlier > tuning::kGrossError || earlier > tuning::kMostDilution * error);
    }
  };
  using Calls = std::map<int, Node>;
  std::map<const RankLog*, Calls> logs_;
};

bool has_wrong_gradient(const Round& round) {
  return std::ranges::any_of(
      round, [](const Judged* j) { return j->target->phase == report::Phase::kBackward && j->is_wrong(); });
}

// An input that changes nothing, such as a mask in another form, is no fault.
bool has_effect(const Target& input, const Round& round) {
  bool has_right_result = input.call->grad && gradients_are_right(round);
  for (const Judged* judged : round) {
    const Target& result = *judged->target;
    if (result.call == input.call && result.phase == report::Phase::kForward && is_aligned(result)) {
      if (judged->is_wrong() && !judged->is_partial) {
        return true;
      }
      has_right_result = true;
    }
  }
  return !has_right_result || (input.call->grad && has_wrong_gradient(round));
}

bool raises_alarm(const Judged& judged, const Round& round) {
  const Target& target = *judged.target;
  if (!is_suspect(judged) || !target.decisive || judged.is_partial) {
    return false;
  }
  return target.phase == report::Phase::kInput ? has_effect(target, round)
                                               : !target.contested || !gradients_are_right(round);
}

Round origins_among(const Round& round, bool unclipped) {
  Round wrong;
  std::vector<double> factors;
  for (const Judged* judged : round) {
    if (judged->target->phase == report::Phase::kBackward && judged->target->unclipped == unclipped) {
      factors.push_back(factor_of(judged->target->total));
      if (judged->is_wrong()) {
        wrong.push_back(judged);
      }
    }
  }
  if (wrong.empty()) {
    return wrong;
  }
  // Clipping by a norm that one wrong gradient has changed scales all the others by one factor.
  std::ranges::sort(factors);
  const double common = factors[factors.size() / 2];
  Round own = wrong;
  std::erase_if(own, [&](const Judged* judged) {
    const tensor::Distance& total = judged->target->total;
    const double left =
        std::hypot(std::sqrt(unexplained_by_scale2(total)), (factor_of(total) - common) * std::sqrt(total.expected2));
    const double error = std::sqrt(total.error2);
    const double allowed = judged->limit.whole * std::max(1.0, std::abs(common));
    return total.non_finite == 0 && left < tuning::kLeftByExplanation * error &&
           (left <= allowed || left < tuning::kNearlyAll * error);
  });
  return own.empty() ? wrong : own;
}

bool has_right_part(const Judged& judged) {
  const auto is_right = [&](const Piece* piece) {
    return piece->distance.expected2 > 0 && judged.limit.ratio(piece->distance) < tuning::kClean;
  };
  return std::ranges::any_of(judged.target->copies(),
                             [&](const auto& copies) { return std::ranges::all_of(copies, is_right); });
}

}  // namespace

void mark_right_elsewhere(std::vector<Judged>& all) {
  std::map<Target::Series, int> last_right;
  for (const Judged& judged : all) {
    if (judged.target->phase == report::Phase::kForward && has_right_part(judged)) {
      int& round = last_right[judged.target->series()];
      round = std::max(round, judged.target->round);
    }
  }
  for (Judged& judged : all) {
    const auto right = is_suspect(judged) ? last_right.find(judged.target->series()) : last_right.end();
    // The first step says little of later ones: an output with a bias and one without agree while it is zero.
    judged.is_right_elsewhere = right != last_right.end() && (right->second > 0 || judged.target->round == 0);
  }
}

bool gradients_are_right(const Round& round) {
  return std::ranges::any_of(round, [](const Judged* j) { return j->target->phase == report::Phase::kBackward; }) &&
         !has_wrong_gradient(round);
}

Round forward_origin(const Round& round, InnerAlarm inner) {
  if (std::ranges::none_of(round, [](const Judged* judged) { return is_suspect(*judged); })) {
    return {};
  }
  const auto alarm = std::ranges::find_if(round, [&](const Judged* j) {
    return inner == InnerAlarm::kAlways ? is_suspect(*j) && !j->is_partial : raises_alarm(*j, round);
  });
  const bool wrong_gradients = has_wrong_gradient(round);
  if (alarm == round.end() && !wrong_gradients && inner != InnerAlarm::kUnlessCleared) {
    return {};
  }
  Flow flow(round);
  Round living;
  bool has_consequence = alarm != round.end() || wrong_gradients;
  for (auto judged = round.begin(); judged != alarm; ++judged) {
    const Target& target = *(*judged)->target;
    if (target.phase != report::Phase::kForward || !is_suspect(**judged)) {
      continue;
    }
    const bool feeds_alarm =
        alarm != round.end() && (target.call->pass == (*alarm)->target->call->pass || (*alarm)->target->call->mark);
    const bool feeds_gradients = wrong_gradients && target.call->grad;
    const bool stands_alone = inner == InnerAlarm::kUnlessCleared && !(*judged)->is_partial && !target.contested &&
                              relative_error(target) <= tuning::kGrossError;
    // Normalising or saturating can hide an error from later outputs and leave it in the gradients.
    if (const bool lives_on = flow.lives_on(target);
        (feeds_alarm || feeds_gradients || stands_alone) && (lives_on || (*judged)->is_right_elsewhere)) {
      living.push_back(*judged);
      has_consequence |= lives_on;
    }
  }
  if (!has_consequence) {
    return {};
  }
  if (alarm != round.end()) {
    living.push_back(*alarm);
  }
  const auto whole = std::ranges::find_if(living, [](const Judged* judged) { return !judged->is_partial; });
  // Partial sums are as they should be if a reduction follows, which makes the copies equal again.
  if (whole != living.begin() &&
      (whole == living.end() ? living.back()->target->decisive : copies_disagree(*(*whole)->target, (*whole)->limit))) {
    return {living.front()};
  }
  return whole == living.end() ? Round{} : Round{*whole};
}

Round backward_origins(const Round& round) {
  const Round unclipped = origins_among(round, true);
  return unclipped.empty() ? origins_among(round, false) : unclipped;
}

}  // namespace rankwise::check
