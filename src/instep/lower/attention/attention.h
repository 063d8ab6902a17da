#pragma once

#include "instep/lower/lowering.h"

namespace instep::lower {

// One call of attention. Operands are [batch, heads, length, width].
struct Attention {
  // A number for each query, and one for each query and key.
  Type rows() const;
  Type pairs() const;
  Type output_type() const;
  // Sums the gradients of the query heads that share a key or a value.
  Value per_key_head(Value x) const;

  Value query;
  Value key;
  Value value;
  // It may be null.
  Value mask;
  // In the dtype of the scores.
  Value scale;
  bool is_causal = false;
  // Whether it is PyTorch's fused op. Instep's own stands for PyTorch's plain formula.
  bool is_pytorchs = true;
  // These are null without dropout. There is a seed for each sample and head.
  Value seeds;
  Value chance;
};

// What the backward pass gets.
struct Saved {
  Value grad;
  Value output;
  Value log_sum_exp;
};

}  // namespace instep::lower
