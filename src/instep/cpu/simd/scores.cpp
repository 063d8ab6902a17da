#include "instep/cpu/simd/scores.h"

#include <algorithm>

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

INSTEP_SIMD void apply(MaskRow mask, int64_t key, int64_t count, float* scores) {
  if (mask.is_seen != nullptr) {
    const auto* const is_seen = reinterpret_cast<const uint8_t*>(mask.is_seen + key);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) scores[i] += is_seen[i] != 0 ? 0 : -kInfinity;
    return;
  }
  std::array<float, kKeysInAChunk> spare;
  const float* const addends = (mask.addends + key).read(count, spare.data());
  for (int64_t i = 0; i < count; i += kLanes)
    store(scores + i, load(scores + i) + load(addends + i, count - i));
}

INSTEP_SIMD void mix_keys(uint32_t seed, int64_t count, float* mixed) {
  Bits lanes{};
  for (int64_t i = 0; i < kLanes; ++i) lanes[i] = seed + i;
  for (int64_t first = 0; first < count; first += kLanes) {
    Bits bits = lanes + static_cast<uint32_t>(first);
    mix(bits);
    store(mixed + first, reinterpret_cast<Floats>(bits));
  }
}

}  // namespace

Block::Block(const Attention& attention, const Packed& keys)
    : attention_(attention), keys_(keys), queries_(kMostQueries, attention.key.width()) {}

void Block::start(const Head& head, int64_t first) {
  head_ = &head;
  first_ = first;
  height_ = std::min(kMostQueries, head.query.height() - first);
  copy(rows_of(head.query), queries_.top(height_));
  // Scaled queries would be rounded again for pairs, so there the scores are scaled.
  for (int64_t i = 0; i < height_ && !keys_.has_pairs(); ++i)
    rescale(queries_.row(i), attention_.scale, head.query.width());
}

Sight Block::sight(int64_t row, int64_t chunk) const {
  const Mask& mask = head_->mask;
  const int64_t query = first_ + row;
  const int64_t keys = attention_.key.height();
  const int64_t seen = attention_.is_causal ? std::min(query + 1, keys) : keys;
  Sight sight{.end = kKeysInAChunk};
  if (mask.sights) {
    const int64_t own = mask.stride == 0 ? 0 : query;
    sight = mask.sights[own * divide_up(keys, kKeysInAChunk) + chunk / kKeysInAChunk];
  }
  sight.end = static_cast<int16_t>(std::clamp<int64_t>(seen - chunk, 0, sight.end));
  return sight;
}

Window Block::window(int64_t top, int64_t chunk) const {
  Window window{.top = top, .height = strip_height(height_ - top)};
  for (int64_t row = top; row < top + window.height; ++row) {
    const Sight own = sight(row, chunk);
    if (own.begin >= own.end) continue;
    window.begin = std::min(window.begin, chunk + own.begin / kTileWidth * kTileWidth);
    window.end = std::max(window.end, chunk + own.end);
  }
  return window;
}

INSTEP_SIMD void Block::score(const Window& window, Strided scores) const {
  const int64_t width = round_up(window.width(), kLanes);
  multiply(scores, strided(queries_).from(window.top), keys_.from(0, window.begin),
           {window.height, width, attention_.key.width()});
  const int64_t chunk = window.begin / kKeysInAChunk * kKeysInAChunk;
  for (int64_t i = 0; i < window.height; ++i) {
    const Sight own = sight(window.top + i, chunk);
    float* const row = scores.from(i).data;
    if (keys_.has_pairs()) rescale(row, attention_.scale, width);
    const int64_t begin = own.begin < own.end ? chunk + own.begin - window.begin : 0;
    const int64_t end = own.begin < own.end ? chunk + own.end - window.begin : 0;
    if (own.is_masked && begin < end) {
      const int64_t aligned = begin / kLanes * kLanes;
      apply(head_->mask.row(first_ + window.top + i), window.begin + aligned, end - aligned,
            row + aligned);
    }
    std::fill(row, row + begin, -kInfinity);
    for (int64_t j = end / kLanes * kLanes; j < width; j += kLanes)
      store(row + j, keep_first(load(row + j), end - j, -kInfinity));
  }
}

Dropout::Dropout(const Attention& attention)
    : threshold_(static_cast<uint32_t>(attention.dropout * kDropoutRange)),
      factor_(1 / (1 - attention.dropout)),
      keys_(threshold_ > 0 ? round_up(attention.key.height(), kLanes) : 0),
      mixed_keys_(keys_) {}

void Dropout::start(const Head& head) {
  seed_ = head.seed;
  mix_keys(static_cast<uint32_t>(seed_ >> 32U), keys_, mixed_keys_.data());
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
