#include "instep/cpu/simd/sight.h"

#include <algorithm>
#include <cstring>

#include "instep/cpu/tuned/scratch.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

Sight sight_between(int64_t begin, int64_t end, bool is_masked) {
  return {static_cast<int16_t>(begin), static_cast<int16_t>(end), is_masked};
}

Sight sight_of(const bool* is_seen, int64_t count) {
  const auto* first = static_cast<const bool*>(std::memchr(is_seen, 1, count));
  if (!first) return {};
  const auto* end = static_cast<const bool*>(memrchr(is_seen, 1, count)) + 1;
  return sight_between(first - is_seen, end - is_seen, std::memchr(first, 0, end - first));
}

// Addends up to `hidden` hide their keys.
INSTEP_SIMD Sight sight_of(const float* addends, int64_t count, float hidden) {
  int begin = static_cast<int>(count);
  int end = 0;
  int zeros = 0;
#pragma omp simd reduction(min : begin) reduction(max : end) reduction(+ : zeros)
  for (int i = 0; i < static_cast<int>(count); ++i) {
    const int is_hidden = -static_cast<int>(addends[i] <= hidden);
    const int place = i | (is_hidden & std::numeric_limits<int>::max());
    begin = place < begin ? place : begin;
    const int after = (i + 1) & ~is_hidden;
    end = after > end ? after : end;
    zeros += static_cast<int>(addends[i] == 0) & ~is_hidden;
  }
  return begin < end ? sight_between(begin, end, zeros < end - begin) : Sight{};
}

}  // namespace

INSTEP_SIMD void survey(MaskRow mask, int64_t keys, bool is_whole, Sight* sights) {
  if (mask.is_seen != nullptr) {
    for (int64_t first = 0; first < keys; first += kKeysInAChunk)
      *sights++ = sight_of(mask.is_seen + first, std::min(kKeysInAChunk, keys - first));
    return;
  }
  // Models hide a key with the lowest float. That leaves it no weight, if another key is not
  // hidden.
  constexpr float kAbyss = -1e30F;
  const Scratch spare(keys);
  const float* const addends = mask.addends.read(keys, spare.data());
  const float hidden = is_whole && peak_of(addends, keys) > kAbyss / 2 ? kAbyss : -kInfinity;
  for (int64_t first = 0; first < keys; first += kKeysInAChunk)
    *sights++ = sight_of(addends + first, std::min(kKeysInAChunk, keys - first), hidden);
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
