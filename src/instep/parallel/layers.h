#pragma once

// Layers whose weights are split over a tensor group. Weights are [out, in]. A size that does not
// divide is padded at its end with zeros, so that all ranks hold equal shapes.

#include <optional>

#include "instep/collective/collective.h"

namespace instep::parallel {

// What the ranks hold on the side of a layer that is not split by features.
enum class Tokens : uint8_t {
  kAll,
  // Sequence parallelism. Tensors have the whole shape, but each rank keeps its part of dim -2.
  kDivided,
};

// This rank's output features. With `feeds_row`, the model goes on computing with them.
at::Tensor column_linear(const at::Tensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, Tokens tokens, bool feeds_row,
                         const collective::Group& group);

// The whole output, from this rank's input features.
at::Tensor row_linear(const at::Tensor& x, const at::Tensor& weight,
                      const std::optional<at::Tensor>& bias, Tokens tokens,
                      const collective::Group& group);

// All the features of a column-parallel output that has `parts` fused projections, less padding.
at::Tensor gather_features(const at::Tensor& x, int64_t features, int64_t parts,
                           const collective::Group& group);

at::Tensor vocabulary_embedding(const at::Tensor& ids, const at::Tensor& weight, int64_t vocabulary,
                                std::optional<int64_t> padding, const collective::Group& group);

// Of logits [..., this rank's classes], or of those that as_whole_features gave.
// `reduction` is an at::Reduction.
at::Tensor vocabulary_cross_entropy(const at::Tensor& given, const at::Tensor& target,
                                    int64_t vocabulary, int64_t ignored, int64_t reduction,
                                    double smoothing, const collective::Group& given_group);

}  // namespace instep::parallel
