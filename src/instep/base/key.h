#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace instep {

// Caches compare whole keys, so a hash collision can never select the wrong program.
using Key = std::vector<int64_t>;

struct KeyHash {
  size_t operator()(std::span<const int64_t> words) const {
    uint64_t hash = words.size();
    for (const int64_t word : words) {
      hash = (hash ^ static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15ULL;
      hash ^= hash >> 32U;
    }
    return hash;
  }
};

}  // namespace instep
