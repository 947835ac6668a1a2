#include "check/replay/replay.hpp"

#include <algorithm>
#include <fstream>

#include "check/align/name_map.hpp"
#include "check/replay/plan.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

// Equal dropout masks and equal shuffles on all ranks are usual, and do little harm.
bool is_noise(const std::string& site, const tensor::TensorView& values) {
  return values.numel() > 1 && site.find("bernoulli") == std::string::npos &&
         site.find("randperm") == std::string::npos;
}

bool all_have(const std::vector<tensor::Tensor>& parts, const tensor::TensorView& like) {
  return std::ranges::all_of(parts, [&](auto& part) { return part.shape == like.shape && part.dtype == like.dtype; });
}

// Stages of one pipeline may draw the same data, so equal streams count once. If all are equal they are kept, since
// their number gives the joined size.
void drop_repeated_streams(std::vector<std::vector<const TensorEvent*>>& streams) {
  std::vector<std::vector<const TensorEvent*>> distinct;
  for (const auto& stream : streams) {
    const auto is_same = [&](const auto& other) {
      return std::ranges::equal(stream, other, {}, &TensorEvent::hash, &TensorEvent::hash);
    };
    if (std::ranges::none_of(distinct, is_same)) {
      distinct.push_back(stream);
    }
  }
  streams = distinct.size() > 1 ? distinct : streams;
}

// Each rank's permutation of its samples becomes a permutation of their places in the joined batch.
tensor::Tensor join_permutations(const std::vector<JoinedPart>& parts, std::int64_t size) {
  const auto order = std::make_shared<IndexMap>(size);
  for (const auto& [values, indices] : parts) {
    for (std::int64_t i = 0; i < values.numel(); ++i) {
      (*order)[indices[i]] = indices.at(static_cast<size_t>(values.at(i)));
    }
  }
  return {{tensor::DType::kI64, {size}, reinterpret_cast<const std::byte*>(order->data())}, order};
}

tensor::Tensor join(const std::string& site, const tensor::TensorView& base, const std::vector<JoinedPart>& parts,
                    size_t dim, bool is_left) {
  const bool is_permutation = site.find("randperm") != std::string::npos && base.dtype == tensor::DType::kI64;
  return is_permutation ? join_permutations(parts, base.numel()) : paste(base, parts, dim, is_left);
}

}  // namespace

Replay::Replay(const std::filesystem::path& file) {
  const nlohmann::json whole = nlohmann::json::parse(std::ifstream(file));
  const nlohmann::json& plan = whole.at(kReplayedDraws);
  runs_ = read_trace(plan.at("trace").get<std::string>());
  std::erase_if(runs_, [&](const Run& run) { return run.world != plan.at("world"); });
  plan.at("turns").get_to(turns_);
  plan.at("reference_groups").get_to(reference_groups_);
  grows_ = plan.at("grows");
  growing_dim_ = plan.at(kGrowingDim);
  has_views_first_ = plan.contains(kViewsFirst);
  is_first_rank_only_ = plan.at("first_rank_only");

  const Run& run = runs_.at(0);
  const std::vector<int> groups = run.data_groups();
  std::set<std::pair<std::string, int>> has_stream;
  std::map<std::pair<int, int>, RankPass> by_turn;
  for (const RankLog& log : run.ranks) {
    const int group = groups[&log - run.ranks.data()];
    std::map<int, RankPass*> by_id;
    for (const CallEvent& call : log.calls) {
      if (call.parent < 0 && !call.mark) {
        RankPass& pass =
            by_turn[{static_cast<int>(by_id.size()), log.rank}] = {.log = &log, .root = &call, .data_group = group};
        by_id[call.id] = &pass;
      }
    }
    for (const CallEvent& call : log.calls) {
      if (call.batch_statistics && by_id.contains(call.pass)) {
        by_id[call.pass]->normalising.push_back(call.name);
        needs_sources_ = true;
      }
    }
    std::map<std::string, Draws> between;
    for (const TensorEvent& event : log.tensors) {
      const auto pass = by_id.find(event.call);
      if (event.role == Role::kInput && pass != by_id.end()) {
        pass->second->inputs.push_back(&event);
      } else if (event.role == Role::kDraw) {
        (pass == by_id.end() ? between : pass->second->draws)[event.name].push_back(&event);
        needs_sources_ = true;
      }
    }
    for (auto& [site, draws] : between) {
      if (has_stream.emplace(site, group).second) {
        std::vector<Draws>& streams = streams_[site];
        streams.push_back(is_first_rank_only_ && !streams.empty() ? Draws(streams.front()) : std::move(draws));
      }
    }
  }
  std::ranges::for_each(streams_, [](auto& entry) { drop_repeated_streams(entry.second); });
  for (auto& [turn, pass] : by_turn) {
    if (!is_first_rank_only_ || pass.log == run.ranks.data()) {
      passes_.push_back(std::move(pass));
    }
  }
}

IndexMap Replay::rows_of(const IndexMap& samples, std::int64_t each) const {
  IndexMap rows;
  for (std::int64_t i = 0; i < each * std::ssize(samples); ++i) {
    rows.push_back(has_views_first_ ? (i / std::ssize(samples) * samples_) + samples[i % std::ssize(samples)]
                                    : (samples[i / each] * each) + (i % each));
  }
  return rows;
}

// By the input whose samples are most distinct, such as token ids rather than a mask. Also gives the reference's count.
std::optional<std::pair<SampleLocation, std::int64_t>> Replay::locate(
    const RankPass& pass, const std::map<std::string, tensor::TensorView>& inputs) const {
  std::optional<std::pair<SampleLocation, std::int64_t>> best;
  std::tuple<bool, bool, std::int64_t> best_score;
  for (const TensorEvent* event : pass.inputs) {
    const auto whole = inputs.find(event->slot);
    if (whole == inputs.end() || event->shape.empty() || event->shape.size() != whole->second.shape.size()) {
      continue;
    }
    const tensor::Tensor part = runs_[0].open(*event);
    const std::optional<SampleLocation> found = locate_samples(part, whole->second);
    // Integers may be indices into the batch, such as a graph's edges, which differ although the samples do not.
    const std::int64_t distinct = count_distinct(hash_slices(part, found ? found->dim : 0));
    const bool is_proof =
        found && tensor::is_floating(part.dtype) && distinct == part.shape[found->dim] && distinct > 1;
    const std::tuple score(!found || part.shape != whole->second.shape, is_proof, distinct);
    if (score > best_score) {
      best = found ? std::optional(std::pair(*found, whole->second.shape[found->dim])) : std::nullopt;
      best_score = score;
    }
  }
  return best;
}

void Replay::begin_pass(const CallEvent& root, const std::map<std::string, tensor::TensorView>& inputs) {
  occurrences_in_pass_.clear();
  sources_.clear();
  is_padded_ = is_left_padded_ = false;
  std::vector<RankPass*> taken;
  std::set<std::int64_t> covered;
  samples_ = -1;
  for (auto pass = passes_.begin(); needs_sources_ && pass != passes_.end() && std::ssize(covered) != samples_;
       ++pass) {
    const CallEvent& call = *pass->root;
    const bool is_alike = std::tie(call.iteration, call.model, call.name, call.grad) ==
                          std::tie(root.iteration, root.model, root.name, root.grad);
    const auto found = is_alike && !pass->is_taken ? locate(*pass, inputs) : std::nullopt;
    if (!found || (samples_ >= 0 && found->second != samples_)) {
      continue;
    }
    const auto& [location, count] = *found;
    taken.push_back(&*pass);
    if (std::ranges::any_of(location.samples, [&](std::int64_t sample) { return covered.contains(sample); })) {
      // A rank that repeats another's samples is used up too. A second pass of the same rank is kept for a later call.
      if (std::ranges::any_of(sources_, [&](const Source& source) { return source.pass->log == pass->log; })) {
        taken.pop_back();
      }
      continue;
    }
    samples_ = count;
    is_padded_ |= !location.padding.sizes.empty();
    is_left_padded_ |= location.padding.is_left;
    const std::int64_t size = std::ssize(location.samples);
    const bool is_repeated = is_first_rank_only_ && count % size == 0 && location.samples == index_range(0, size);
    for (std::int64_t start = 0; start < (is_repeated ? count : 1); start += size) {
      sources_.push_back({&*pass, is_repeated ? index_range(start, size) : location.samples});
      covered.insert(sources_.back().samples.begin(), sources_.back().samples.end());
    }
  }
  if (std::ssize(covered) != samples_) {
    sources_.clear();
    return;
  }
  std::ranges::for_each(taken, [&](RankPass* pass) { pass->is_taken = !is_first_rank_only_; });
  // A rank that has made a pass of its own, as for a summary of the model, is found after the others.
  std::ranges::stable_sort(sources_, {}, [](const Source& source) { return source.pass->data_group; });
  IndexMap order;
  for (const Source& source : sources_) {
    order.insert(order.end(), source.samples.begin(), source.samples.end());
  }
  is_in_rank_order_ = std::ranges::is_sorted(order);
}

std::vector<std::pair<IndexMap, bool>> Replay::normalisation_groups(const std::string& module,
                                                                    std::int64_t rows) const {
  // The calls inside a compiled model are not seen, so its own call stands for them.
  const auto covers = [&](const std::string& name) { return is_submodule(module, name); };
  std::vector<std::pair<IndexMap, bool>> groups;
  for (const auto& [pass, samples] : sources_) {
    if (rows % samples_ != 0 || std::ranges::none_of(pass->normalising, covers)) {
      return {};
    }
    groups.emplace_back(rows_of(samples, rows / samples_), pass->log == runs_[0].ranks.data());
  }
  return groups;
}

// The draws, at this occurrence, of the ranks whose work the reference's `rank` does. Ranks that drew alike count
// once, unless `with_repeats`.
std::vector<tensor::Tensor> Replay::parts_at(const std::string& site, std::int64_t occurrence, int rank,
                                             bool with_repeats) const {
  const auto [turns, block] = turns_.contains(site) ? turns_.at(site) : std::pair(1, 1);
  const auto index = static_cast<size_t>((occurrence / block / turns * block) + (occurrence % block));
  Draws events;
  for (const Draws& stream : streams_.at(site)) {
    if (index < stream.size()) {
      events.push_back(stream[index]);
    }
  }
  const auto is_first = [&](const TensorEvent* event) { return event->hash == events[0]->hash; };
  if (events.empty() || (!with_repeats && std::ranges::all_of(events, is_first))) {
    return events.empty() ? std::vector<tensor::Tensor>{} : std::vector{runs_[0].open(*events[0])};
  }
  std::vector<tensor::Tensor> parts;
  for (const TensorEvent* event : share_of(events, {turns, reference_groups_}, occurrence / block, rank)) {
    parts.push_back(runs_[0].open(*event));
  }
  return parts;
}

ReplayedDraw Replay::draw(const std::string& site, const tensor::TensorView& own, bool may_grow, int rank) {
  if (!streams_.contains(site)) {
    return {};
  }
  const std::int64_t occurrence = occurrences_[site]++;
  const bool must_grow = grows_ && may_grow && own.numel() > 1;
  std::vector<tensor::Tensor> parts = parts_at(site, occurrence, rank, is_first_rank_only_ && must_grow);
  const bool is_one_draw = parts.size() == 1;
  ReplayedDraw result{.facts = {facts::kJoined}};
  if (is_one_draw && all_have(parts, own)) {
    result.values = parts[0];
    return result;
  }
  parts = parts_at(site, occurrence, rank, true);
  const bool has_dtype = !parts.empty() && parts[0].dtype == own.dtype;
  if (const auto dims = has_dtype ? joining_dims(own.shape, parts) : std::vector<size_t>{};
      !dims.empty() && !all_have(parts, own)) {
    // Noise for padding that no rank has is zero, so that the padding still has one value and can be told from data.
    const tensor::TensorView base{
        own.dtype, own.shape,
        site.find("(randn") == std::string::npos && site.find("(normal") == std::string::npos ? own.data : nullptr};
    result.values = join(site, base, end_to_end(parts, dims[0]), dims[0], is_left_padded_);
    if (is_one_draw && !is_first_rank_only_ && is_noise(site, parts[0])) {
      result.facts.emplace_back(facts::kSameDraws);
    }
    // The parts were laid end to end, and the samples that they are for may not be.
    if (!is_in_rank_order_) {
      result.facts.emplace_back(facts::kOwnDraws);
    }
  } else if (must_grow && has_dtype && all_have(parts, own)) {
    tensor::TensorView grown{own.dtype, own.shape, nullptr};
    const size_t dim = std::min(growing_dim_, own.shape.size() - 1);
    grown.shape[dim] *= std::ssize(parts);
    result.values = join(site, grown, end_to_end(parts, dim), dim, false);
    result.facts.emplace_back(facts::kGuessedJoin);
  } else {
    // What is drawn only once, such as a rank's dataset or a warm-up's input, shows in the model's inputs if it
    // matters. So does what is drawn without gradients.
    const bool is_repeated = streams_.at(site).front().size() > 1;
    const bool was_drawn = !parts.empty() || occurrence < std::ssize(streams_.at(site).front());
    result.facts.assign(was_drawn && is_repeated && !site.ends_with("no_grad)") ? 1 : 0, facts::kOwnDraws);
  }
  return result;
}

ReplayedDraw Replay::draw_in_pass(const std::string& site, const tensor::TensorView& own) {
  const size_t occurrence = occurrences_in_pass_[site]++;
  std::vector<tensor::Tensor> parts;
  std::set<std::string> distinct;
  for (const auto& [pass, samples] : sources_) {
    const auto draws = pass->draws.find(site);
    if (draws == pass->draws.end() || occurrence >= draws->second.size() ||
        draws->second[occurrence]->dtype != own.dtype) {
      return {};
    }
    parts.push_back(runs_[0].open(*draws->second[occurrence]));
    distinct.insert(draws->second[occurrence]->hash);
  }
  if (distinct.size() == 1 && all_have(parts, own)) {
    return {.values = parts[0], .is_proved = true};
  }
  for (const size_t dim : parts.empty() ? std::vector<size_t>{} : joining_dims(own.shape, parts)) {
    const std::int64_t each = own.shape[dim] / samples_;
    std::vector<JoinedPart> placed;
    for (size_t i = 0; i < parts.size() && parts[i].shape[dim] == each * std::ssize(sources_[i].samples) &&
                       (is_padded_ || agree_except(parts[i].shape, own.shape, dim));
         ++i) {
      placed.push_back({parts[i], rows_of(sources_[i].samples, each)});
    }
    if (placed.size() == parts.size()) {
      // Samples that are merged with another dimension may come first or second in it.
      ReplayedDraw result{.values = join(site, own, placed, dim, is_left_padded_), .is_proved = each == 1};
      if (distinct.size() == 1 && parts.size() > 1 && !is_first_rank_only_ && is_noise(site, parts[0])) {
        result.facts.emplace_back(facts::kSameDraws);
      }
      return result;
    }
  }
  return {};
}

}  // namespace rankwise::check
