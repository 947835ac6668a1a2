#include "failure/logs/keyword_filter.hpp"

#include <fmt/format.h>

#include <cstring>

#include "base/error.hpp"

namespace rankwise::failure {
namespace {

constexpr unsigned kHashBits = 15;

size_t hash_at(const char* bytes) {
  std::uint32_t four = 0;
  std::memcpy(&four, bytes, sizeof four);
  return (four * 0x9E3779B1U) >> (32 - kHashBits);
}

// The offset of the substring of `word` that ordinary text is least likely to hold.
size_t rarest_substring(std::string_view word) {
  constexpr std::string_view kCommonFirst = " etaorinsl:cdpmu";
  size_t best = 0;
  size_t best_score = 0;
  for (size_t at = 0; at + KeywordFilter::kShortest <= word.size(); ++at) {
    size_t score = 0;
    for (const char c : word.substr(at, KeywordFilter::kShortest)) {
      score += std::min(kCommonFirst.find(c), kCommonFirst.size());
    }
    if (score > best_score) {
      best = at;
      best_score = score;
    }
  }
  return best;
}

}  // namespace

KeywordFilter::KeywordFilter(std::span<const Dialect> dialects) : bucket_of_(size_t{1} << kHashBits), buckets_(1) {
  for (size_t index = 0; index < dialects.size(); ++index) {
    const std::string_view word = dialects[index].keyword;
    if (word.size() < kShortest || index >= Hits().size()) {
      throw base::Error(fmt::format("keyword {} is '{}': expected at most {} keywords of at least {} bytes", index,
                                    word, Hits().size(), kShortest));
    }
    // `find` probes even positions only. Wherever the word lies, one of two neighbouring offsets falls on one.
    const size_t start = rarest_substring(word);
    for (const size_t offset : {start, start + 1}) {
      std::uint16_t& bucket = bucket_of_[hash_at(&word[offset])];
      if (bucket == 0) {
        bucket = static_cast<std::uint16_t>(buckets_.size());
        buckets_.emplace_back();
      }
      buckets_[bucket].push_back({word, index, offset});
    }
  }
}

KeywordFilter::Hits KeywordFilter::find(std::string_view line) const {
  Hits hits;
  const std::uint16_t* bucket_of = bucket_of_.data();
  for (size_t at = 0; at + 4 <= line.size(); at += 2) {
    if (const std::uint16_t bucket = bucket_of[hash_at(&line[at])]; bucket != 0) [[unlikely]] {
      for (const Candidate& candidate : buckets_[bucket]) {
        if (at >= candidate.offset && line.substr(at - candidate.offset).starts_with(candidate.word)) {
          hits.set(candidate.index);
        }
      }
    }
  }
  return hits;
}

}  // namespace rankwise::failure
