#pragma once

// Megatron's mappings (Shoeybi et al. 2019, section 3; Korthikanti et al. 2022, section 4.2), for a
// loss that every member of a tensor group computes alike. Outside a region the members hold equal
// activations and whole gradients. Inside, each holds its own part of both.

#include "instep/collective/collective.h"

namespace instep::parallel {

// The identity. The gradient is summed.
at::Tensor copy_to_region(const at::Tensor& x, const collective::Group& group);
// The sum. The gradient passes through.
at::Tensor reduce_from_region(const at::Tensor& x, const collective::Group& group);
// This rank's part along `dim`. The gradient is gathered.
at::Tensor scatter_to_region(const at::Tensor& x, int64_t dim, const collective::Group& group);
// All ranks' parts along `dim`. The gradient is this rank's part.
at::Tensor gather_from_region(const at::Tensor& x, int64_t dim, const collective::Group& group);

// For Instep's own layers. With `by_tokens`, a sum is left split along dim -2, if that divides.
at::Tensor with_summed_gradient(const at::Tensor& x, bool by_tokens,
                                const collective::Group& group);
at::Tensor summed(const at::Tensor& x, bool by_tokens, const collective::Group& group);

// As gather_from_region along the last dimension, but nothing is sent until something needs the
// whole. `x` has this rank's part of each of `parts` projections, and then any padding.
at::Tensor as_whole_features(const at::Tensor& x, int64_t features, int64_t parts,
                             const collective::Group& group);
// The reverse, for one projection. It is free if `x` is still split so.
at::Tensor own_features(const at::Tensor& x, const collective::Group& group);

// Says that `x`, and what follows from it, differs among the members.
void mark_own_part(const at::Tensor& x);
// Whether `x` follows from as_whole_features or a sum by tokens, with no other sum in between.
bool is_whole_of_parts(const at::Tensor& x);

// Makes the device's random numbers differ among the members, or agree again. The choice is part of
// the generator's state, so activation checkpointing saves and restores it.
void draw_apart(bool apart, const collective::Group& group);

int64_t own_rank(const at::Tensor& x, const collective::Group& group);

}  // namespace instep::parallel
