#pragma once

// What both passes of attention need: a few queries' scores for a chunk of keys, and their dropout.

#include "instep/base/dropout.h"
#include "instep/cpu/simd/panels.h"
#include "instep/cpu/tuned/attention.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

// Some queries, and the keys of one chunk outside which they see none.
struct Window {
  bool is_empty() const { return begin >= end; }
  int64_t width() const { return end - begin; }

  // Within the block.
  int64_t top;
  int64_t height;
  // Among all keys. The first starts a panel.
  int64_t begin = std::numeric_limits<int64_t>::max();
  int64_t end = 0;
};

// The queries of a head that take each chunk of keys together, while it is in the cache.
class Block {
 public:
  static constexpr int64_t kMostQueries = 96;

  Block(const Attention& attention, const Packed& keys);

  void start(const Head& head, int64_t first);
  int64_t first() const { return first_; }
  int64_t height() const { return height_; }
  Matrix rows_of(const Matrix& matrix) const { return matrix.with_rows(first_, height_); }

  // One strip of queries, from `top` on, in the chunk that starts at that key.
  Window window(int64_t top, int64_t chunk) const;
  // Writes its scores, which are scaled and masked.
  void score(const Window& window, Strided scores) const;

 private:
  Sight sight(int64_t row, int64_t chunk) const;

  const Attention& attention_;
  const Packed& keys_;
  ScratchMatrix queries_;
  const Head* head_ = nullptr;
  int64_t first_ = 0;
  int64_t height_ = 0;
};

// See base/dropout.h.
class Dropout {
 public:
  explicit Dropout(const Attention& attention);

  explicit operator bool() const { return threshold_ > 0; }
  // For the weights that are kept.
  float factor() const { return factor_; }
  void start(const Head& head);

  // One query's draws, from some key on.
  struct Row {
    // `x` where the keys from `i` on are kept, and zero elsewhere.
    INSTEP_SIMD [[gnu::always_inline]] Floats kept(Floats x, int64_t i) const {
      Bits bits = reinterpret_cast<Bits>(load(keys + i)) + query;
      mix(bits);
      return bits >= threshold ? x : splat(0);
    }

    const float* keys;
    uint32_t query;
    uint32_t threshold;
  };

  Row row(int64_t query, int64_t first_key) const {
    auto bits = static_cast<uint32_t>(query + seed_);
    mix(bits);
    return {mixed_keys_.data() + first_key, bits, threshold_};
  }

 private:
  uint32_t threshold_;
  float factor_;
  int64_t keys_;
  // Bits, in the memory of floats.
  Scratch mixed_keys_;
  uint64_t seed_ = 0;
};

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
