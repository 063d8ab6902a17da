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

// Makes the device's random numbers differ among the members, or agree again. The choice is part of
// the generator's state, so activation checkpointing saves and restores it.
void draw_apart(bool apart, const collective::Group& group);

int64_t own_rank(const at::Tensor& x, const collective::Group& group);

}  // namespace instep::parallel
