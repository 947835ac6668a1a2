#include "parity/origin.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "parity/cause.hpp"

namespace rankwise {
namespace {

// Well inside the limit: an error that has merely been diluted leaves a tensor nearer to it.
constexpr double kClean = 0.5;
// An error this large cannot leave the gradients right, so beside right gradients it is a misalignment.
constexpr double kGross = 0.3;

bool is_suspect(const Judged& judged) {
  return judged.target->call != nullptr && judged.target->certain && judged.is_wrong();
}

// Follows an error through the reference's calls.
class Flow {
 public:
  explicit Flow(const Round& round) {
    for (const Judged* judged : round) {
      const Target& target = *judged->target;
      if (target.phase != Phase::kForward) {
        continue;
      }
      const auto [place, is_new] = logs_.try_emplace(target.log);
      Calls& calls = place->second;
      for (auto call = target.log->calls.begin(); is_new && call != target.log->calls.end(); ++call) {
        calls[call->id].parent = call->parent;
        for (const int source : call->sources) {
          calls[source].consumers.push_back(call->id);
        }
      }
      if (target.certain && is_floating(target.expected.dtype())) {
        Node& node = calls[target.call->id];
        node.worst = std::max(node.worst, judged->ratio);
      }
    }
  }

  /// Whether it reaches the end of its pass through no call that is right.
  bool lives_on(const Target& target) {
    Calls& calls = logs_[target.log];
    for (int above = target.call->parent, below = target.call->id; above >= 0 && above < below;
         below = std::exchange(above, calls[above].parent)) {
      if (calls[above].is_clean()) {
        return false;
      }
    }
    std::vector<int> pending{target.call->id};
    std::map<int, bool> seen;
    while (!pending.empty()) {
      const Node& node = calls[pending.back()];
      pending.pop_back();
      if (node.parent < 0) {
        return true;
      }
      // With no graph, as under no_grad, all that is known to depend on a call is its parent.
      for (const int next : node.consumers.empty() ? std::vector{node.parent} : node.consumers) {
        if (!calls[next].is_clean() && !std::exchange(seen[next], true)) {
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
    double worst = -1;

    [[nodiscard]] bool is_clean() const { return worst >= 0 && worst < kClean; }
  };
  using Calls = std::map<int, Node>;
  std::map<const RankLog*, Calls> logs_;
};

bool has_wrong_gradient(const Round& round) {
  return std::ranges::any_of(round,
                             [](const Judged* j) { return j->target->phase == Phase::kBackward && j->is_wrong(); });
}

bool raises_alarm(const Judged& judged, bool right_gradients) {
  const Target& target = *judged.target;
  if (!is_suspect(judged) || !target.decisive || judged.is_partial) {
    return false;
  }
  if (target.call->mark || !right_gradients || judged.limit.whole == 0) {
    return true;
  }
  const bool is_gross = target.total.error2 > kGross * kGross * target.total.expected2;
  // An input that changes nothing, such as a mask in another form, is no fault.
  return target.phase == Phase::kForward && !(is_gross && target.call->grad);
}

}  // namespace

bool gradients_are_right(const Round& round) {
  return std::ranges::any_of(round, [](const Judged* j) { return j->target->phase == Phase::kBackward; }) &&
         !has_wrong_gradient(round);
}

Round forward_origin(const Round& round) {
  const bool right_gradients = gradients_are_right(round);
  const auto alarm = std::ranges::find_if(round, [&](const Judged* j) { return raises_alarm(*j, right_gradients); });
  if (alarm == round.end() && !has_wrong_gradient(round)) {
    return {};
  }
  Flow flow(round);
  Round living;
  for (auto judged = round.begin(); judged != alarm; ++judged) {
    const Target& target = *(*judged)->target;
    if (target.phase == Phase::kForward && is_suspect(**judged) && flow.lives_on(target) &&
        (alarm == round.end() ? target.call->grad
                              : target.call->pass == (*alarm)->target->call->pass || (*alarm)->target->call->mark)) {
      living.push_back(*judged);
    }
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
  // With no wrong output to vouch for it, one odd activation is not enough.
  return whole == living.end() || (alarm == round.end() && living.size() < 2) ? Round{} : Round{*whole};
}

Round backward_origins(const Round& round) {
  Round wrong;
  std::vector<double> factors;
  for (const Judged* judged : round) {
    if (judged->target->phase == Phase::kBackward) {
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
    const Distance& total = judged->target->total;
    const double off = (factor_of(total) - common) * std::sqrt(total.expected2);
    const double left2 = unexplained_by_scale2(total) + (off * off);
    const double allowed = judged->limit.whole * std::max(1.0, std::abs(common));
    return total.non_finite == 0 && left2 < total.error2 / 4 &&
           (left2 <= allowed * allowed || left2 < total.error2 / 1e4);
  });
  return own.empty() ? wrong : own;
}

}  // namespace rankwise
