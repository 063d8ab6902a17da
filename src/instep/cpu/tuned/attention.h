#pragma once

#include "instep/cpu/tuned/matrix.h"

namespace instep::cpu::tuned {

// A query's scores exist for this many keys at a time.
constexpr int64_t kKeysInAChunk = 256;

// The keys of one chunk outside which a query sees none.
struct Sight {
  int16_t begin = 0;
  int16_t end = 0;
  // Whether the mask changes any score among them.
  bool is_masked = false;
};

// One query's row of a mask: floats to add to its scores, or whether it sees each key. Or neither.
struct MaskRow {
  Elements addends;
  const bool* is_seen = nullptr;
};

struct Mask {
  MaskRow row(int64_t query) const {
    return {first.addends ? first.addends + query * stride : Elements(),
            first.is_seen ? first.is_seen + query * stride : nullptr};
  }

  MaskRow first;
  // Zero if all queries have one row.
  int64_t stride = 0;
  // For each row and chunk. Null if there is no mask.
  const Sight* sights = nullptr;
};

// Each matrix has a row for each query.
struct Head {
  Matrix query;
  Matrix output;
  float* log_sum_exp = nullptr;
  Mask mask;
  uint64_t seed = 0;

  // For the backward pass. The mask's gradient is contiguous, or null.
  Matrix output_grad;
  Matrix query_grad;
  float* mask_grad = nullptr;
};

// Heads that share their keys and values.
struct Attention {
  Matrix key;
  Matrix value;
  std::span<const Head> heads;
  float scale = 1;
  bool is_causal = false;
  float dropout = 0;

  // For the backward pass.
  Matrix key_grad;
  Matrix value_grad;
  // Under a huge mask, log_sum_exp rounds to the peak. PyTorch's fused op lets the weights then sum
  // to more than one, and its plain formula does not.
  bool renormalizes = false;
};

}  // namespace instep::cpu::tuned
