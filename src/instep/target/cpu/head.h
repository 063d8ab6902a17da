#pragma once

#include "instep/graph/step.h"

namespace instep::target {

// What the kernel "head" makes of the logits' gradient G, with one more operand X.
enum class HeadGradient : uint8_t {
  kRows,               // G @ X
  kRowsTransposed,     // X @ G^T
  kClasses,            // G^T @ X
  kClassesTransposed,  // X @ G
  kBias,               // The sum of its rows. X is absent.
};

// Finds the large logits that only go from a product into cross entropy, and whose gradient only
// goes into products. One kernel then does all of that a band of rows at a time, with the same
// bits.
void fuse_heads(graph::Step& step);

}  // namespace instep::target
