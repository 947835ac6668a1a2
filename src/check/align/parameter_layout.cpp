#include "check/judge/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "check/judge/shards.hpp"
#include "check/judge/tuning.hpp"

namespace rankwise::check {
namespace {

std::vector<Source> initial_values(const Run& run, const RankLog& log) {
  std::vector<Source> sources;
  for (const TensorEvent& event : log.tensors) {
    if (event.role == Role::kInitial) {
      sources.push_back({.run = &run, .log = &log, .event = &event});
    }
  }
  return sources;
}

bool same_place(const TensorEvent& first, const TensorEvent& second) {
  return first.key == second.key && first.shape == second.shape && whole_shape(first) == whole_shape(second) &&
         first.placement.has_value() == second.placement.has_value() &&
         (!first.placement || first.placement->held == second.placement->held);
}

bool have_one_layout(const Run& reference, const Run& actual) {
  return std::ranges::equal(reference.ranks, actual.ranks, [&](const RankLog& first, const RankLog& second) {
    return first.rank == second.rank &&
           std::ranges::equal(initial_values(reference, first), initial_values(actual, second),
                              [](const Source& a, const Source& b) { return same_place(*a.event, *b.event); });
  });
}

// Two ranks' shards of a constant have equal values, so a module's parameters are told apart all together.
std::vector<Source> distinct_parameters(const Run& reference, bool keep_copies) {
  std::vector<Source> distinct;
  std::set<std::string> seen;
  for (const RankLog& log : reference.ranks) {
    const std::vector<Source> sources = initial_values(reference, log);
    std::map<Path, std::string> contents;
    for (const Source& source : sources) {
      std::string& content = contents[parent_of(path_of(*source.event))];
      content += source.event->hash;
      for (const auto& ranges : source.event->placement.value_or(Placement{}).held) {
        content += fmt::format("@{}", ranges.empty() ? -1 : ranges.front().start);
      }
    }
    for (const Source& source : sources) {
      const bool is_new = seen.insert(source.event->key + contents[parent_of(path_of(*source.event))]).second;
      if ((is_new || keep_copies) && tensor::numel_of(source.event->shape) > 0) {
        distinct.push_back(source);
      }
    }
  }
  return distinct;
}

class Matcher {
 public:
  explicit Matcher(Layout& layout) : layout_(layout), finder_(layout.expected) {
    for (size_t i = 0; i < layout.expected.size(); ++i) {
      const TensorEvent& event = *layout.expected[i].event;
      by_name_[event.name].push_back(i);
      for (const std::string& alias : event.aliases) {
        by_name_[alias].push_back(i);
      }
      if (event.model >= 0) {
        names_.insert(event.name);
        of_models_.push_back(i);
      }
    }
  }

  void match_all() {
    find_unnamed_shapes();
    for (RankLayout& rank : layout_.ranks) {
      std::set<std::string> names;
      for (const Holding& holding : rank.holdings) {
        if (holding.initial.event->model >= 0) {
          names.insert(holding.initial.event->name);
        }
      }
      rank.has_every_name = layout_.paired || names == names_;
    }
    // Matrices first: a vector takes its cut from the matrix beside it.
    for (const bool matrices : {true, false}) {
      for (const bool settle : {false, true}) {
        for (RankLayout& rank : layout_.ranks) {
          for (Holding& holding : rank.holdings) {
            const TensorEvent& event = *holding.initial.event;
            if ((whole_shape(event).size() > 1) == matrices && holding.links.empty() &&
                tensor::numel_of(event.shape) > 0) {
              match(rank, holding, settle);
            }
          }
        }
      }
      for (size_t i = 0; i < layout_.expected.size(); ++i) {
        const TensorEvent& event = *layout_.expected[i].event;
        if ((event.shape.size() > 1) == matrices && variants(i).size() == 1) {
          finder_.hand_out_missing(i, layout_.ranks);
        }
      }
    }
  }

 private:
  [[nodiscard]] Path path(size_t expected) const { return path_of(*layout_.expected[expected].event); }

  [[nodiscard]] std::vector<size_t> called(const std::string& name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? std::vector<size_t>{} : found->second;
  }

  // Those of the reference's parameters that `event` has the name of, and whose shape it has or is a cut of.
  [[nodiscard]] std::vector<size_t> named_alike(const TensorEvent& event) const {
    std::vector<size_t> found = called(event.name);
    const tensor::Shape& shape = whole_shape(event);
    std::erase_if(found, [&](size_t i) {
      const tensor::Shape& whole = whole_shape(*layout_.expected[i].event);
      bool is_cut = false;
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        is_cut |= agree_beside(shape, whole, dim);
      }
      return shape != whole && !is_cut;
    });
    return found;
  }

  // Stages that number their layers from 0 leave some of the reference's names on no rank.
  void find_unnamed_shapes() {
    std::set<size_t> named;
    for (const RankLayout& rank : layout_.ranks) {
      for (const Holding& holding : rank.holdings) {
        std::ranges::copy(named_alike(*holding.initial.event), std::inserter(named, named.end()));
      }
    }
    for (const size_t index : of_models_) {
      if (!named.contains(index)) {
        unnamed_shapes_.insert(whole_shape(*layout_.expected[index].event));
      }
    }
  }

  // Stages with one seed draw equal values for different layers, so a name outranks values unless it may be a new one.
  [[nodiscard]] bool has_trusted_name(const TensorEvent& event) const {
    const std::vector<size_t> found = named_alike(event);
    return !found.empty() && !unnamed_shapes_.contains(whole_shape(event)) &&
           (unnamed_shapes_.empty() || whole_shape(*layout_.expected[found.front()].event) == whole_shape(event));
  }

  // The reference's shards of one parameter.
  [[nodiscard]] std::vector<size_t> variants(size_t expected) const {
    std::vector<size_t> all = called(path(expected).second);
    std::erase_if(all, [&](size_t other) { return path(other) != path(expected); });
    return all;
  }

  [[nodiscard]] std::vector<size_t> namesakes(const RankLayout& rank, const Holding& holding) const {
    const TensorEvent& event = *holding.initial.event;
    const Path guess = rank.renames.translate(path_of(event)).value_or(path_of(event));
    std::vector<size_t> found = called(guess.second);
    for (auto alias = event.aliases.begin(); found.empty() && alias != event.aliases.end(); ++alias) {
      found = called(*alias);
    }
    const auto narrow = [&](const auto& keep) {
      if (std::ranges::any_of(found, keep)) {
        std::erase_if(found, std::not_fn(keep));
      }
    };
    narrow([&](size_t i) { return path(i).first == guess.first; });
    if (layout_.paired) {
      narrow([&](size_t i) { return layout_.expected[i].log->rank == rank.log->rank; });
    }
    return found;
  }

  std::vector<Link> place(const RankLayout& rank, const Holding& holding, const std::vector<size_t>& candidates) {
    std::vector<Link> links;
    for (const size_t expected : candidates) {
      std::optional<Link> link = finder_.declared(holding, expected);
      link = link ? link : finder_.learnt(holding, expected, rank);
      if (link && (!link->spans.empty() || candidates.size() == 1)) {
        links.push_back(std::move(*link));
      }
    }
    return links;
  }

  [[nodiscard]] std::vector<Link> only_exact(const Holding& holding, std::vector<Link> links) const {
    std::erase_if(links, [&](const Link& link) { return !finder_.is_exact(holding, link); });
    return links;
  }

  // The links to one parameter, out of several with equal values: by its neighbours' names, else by its gradient.
  [[nodiscard]] std::vector<Link> choose(const RankLayout& rank, const Holding& holding,
                                         std::vector<Link> links) const {
    const Path own = path_of(*holding.initial.event);
    const std::optional<Path> predicted = rank.renames.translate(own);
    const bool is_predicted = std::ranges::any_of(links, [&](const Link& l) { return path(l.expected) == predicted; });
    Path best;
    double best_score = -1;
    for (const Link& link : links) {
      const Path candidate = path(link.expected);
      const double likeness = is_predicted ? 0 : finder_.gradient_likeness(holding, link);
      // A gradient that is like none is wrong, and then the first parameter that no other has taken is the best guess.
      const double score =
          is_predicted ? static_cast<double>(candidate == predicted)
          : likeness > tuning::kLikeGradient
              ? 2 + likeness + (candidate.second == own.second ? 1e-6 : 0)
              : static_cast<double>(!taken_.contains(candidate)) + (candidate.second == own.second ? 0.5 : 0);
      if (score > best_score) {
        best_score = score;
        best = candidate;
      }
    }
    std::erase_if(links, [&](const Link& link) { return path(link.expected) != best; });
    return links;
  }

  // Looking for a shard in every parameter is slow, so it is done only if no whole one is equal.
  std::vector<Link> equal_in_value(const RankLayout& rank, const Holding& holding) {
    const std::vector<size_t> named = namesakes(rank, holding);
    std::vector<size_t> likely = of_models_;
    std::erase_if(likely, [&](size_t i) {
      return whole_shape(*layout_.expected[i].event) != whole_shape(*holding.initial.event) &&
             std::ranges::count(named, i) == 0;
    });
    std::vector<Link> links = only_exact(holding, place(rank, holding, likely));
    if (links.empty()) {
      links = only_exact(holding, place(rank, holding, of_models_));
    }
    return links;
  }

  std::vector<Link> search_flat(const Holding& holding, const std::vector<size_t>& named) {
    std::vector<Link> links = finder_.flattened(holding, named);
    if (links.empty() && failed_searches_ < tuning::kMostFlatMisses) {
      links = finder_.flattened(holding, of_models_);
      failed_searches_ += links.empty() ? 1 : 0;
    }
    return links;
  }

  // Until `settle`, it links only what the values leave in no doubt, which teaches the renames for the rest.
  void match(RankLayout& rank, Holding& holding, bool settle) {
    const TensorEvent& event = *holding.initial.event;
    std::vector<Link> links;
    if (!rank.has_every_name && event.model >= 0 && !has_trusted_name(event)) {
      links = equal_in_value(rank, holding);
      const auto is_other = [&](const Link& link) { return path(link.expected) != path(links[0].expected); };
      if (std::ranges::any_of(links, is_other)) {
        links = settle ? choose(rank, holding, std::move(links)) : std::vector<Link>{};
      }
      if (links.empty() && !settle) {
        return;
      }
    }
    const std::vector<size_t> named = namesakes(rank, holding);
    const bool is_buffer = event.model < 0 && !layout_.paired;
    if (links.empty()) {
      links = place(rank, holding, named);
      if (auto exact = only_exact(holding, links); (links.size() > 1 && !exact.empty()) || is_buffer) {
        links = std::move(exact);
      }
    }
    if (is_buffer && links.size() == 1 && !links[0].cut.empty()) {
      links.clear();  // A flat buffer is full of constant runs, which mislead the search for single slices.
    }
    if (const auto chunk = is_buffer && links.empty() && named.size() == 1 ? finder_.chunk_of_buffer(holding, named[0])
                                                                           : std::nullopt) {
      links = {*chunk};
    }
    if (links.empty() && settle) {
      holding.links = search_flat(holding, named);
      holding.links = holding.links.empty() ? place(rank, holding, named) : holding.links;
    } else if (!links.empty()) {
      holding.links = std::move(links);
      taken_.insert(path(holding.links[0].expected));
      learn_names(rank, holding);
    }
  }

  void learn_names(RankLayout& rank, const Holding& holding) const {
    const TensorEvent& event = *holding.initial.event;
    const TensorEvent& expected = *layout_.expected[holding.links[0].expected].event;
    const bool is_alias = std::ranges::find(expected.aliases, event.name) != expected.aliases.end();
    if (is_alias || event.name == expected.name) {
      rank.renames.learn(path_of(event), {expected.model, event.name});
    } else if (event.aliases.empty() && expected.aliases.empty()) {  // A tied weight could be any of its modules.
      rank.renames.learn(path_of(event), path_of(expected));
    }
  }

  Layout& layout_;
  ShardFinder finder_;
  std::map<std::string, std::vector<size_t>> by_name_;
  std::set<std::string> names_;
  std::set<tensor::Shape> unnamed_shapes_;
  std::set<Path> taken_;
  int failed_searches_ = 0;
  std::vector<size_t> of_models_;
};

}  // namespace

const TensorEvent* parameter_event(const Source& initial, Role role, int round, bool unclipped) {
  const auto find = [&](const char* kind) {
    return initial.log->find(fmt::format("{}/{}/{}/{}", round, kind, initial.event->model, initial.event->name));
  };
  const TensorEvent* earlier = unclipped ? find("unclipped") : nullptr;
  return earlier != nullptr ? earlier : find(role == Role::kGradient ? "gradient" : "updated");
}

Layout learn_layout(const Run& reference, const Run& actual) {
  Layout layout;
  layout.paired = have_one_layout(reference, actual);
  layout.expected = distinct_parameters(reference, layout.paired);
  for (const RankLog& log : actual.ranks) {
    RankLayout& rank = layout.ranks.emplace_back(RankLayout{.log = &log});
    for (const Source& source : initial_values(actual, log)) {
      rank.holdings.push_back({.initial = source});
    }
  }
  Matcher(layout).match_all();
  return layout;
}

}  // namespace rankwise::check
