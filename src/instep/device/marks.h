#pragma once

// SPMD's shardings, for tensors. Each sharding here is of a tensor's own dimensions.

#include <vector>

#include <ATen/core/Tensor.h>

#include "instep/hlo/sharding.h"

namespace instep::device {

// A tensor that covers its storage keeps the mark through later writes. For any other view it only
// tells the partitioner of the present content.
void mark_sharding(const at::Tensor& x, const hlo::Sharding* sharding);
// Gives an unwritten tensor of the same shape the mark of another, if that has one.
void mark_like(const at::Tensor& model, const at::Tensor& unwritten);
// Every device then has all of it.
void clear_sharding(const at::Tensor& x);
// Null if it has none.
const hlo::Sharding* sharding_mark(const at::Tensor& x);
// Its mark, or what the partitioner chose, for which the step may end. Null if neither has.
const hlo::Sharding* sharding_of(const at::Tensor& x);

// On the CPU, for each of this host's devices. They are padded with zeros.
std::vector<at::Tensor> local_parts(const at::Tensor& x);
void load_parts(const at::Tensor& x, const hlo::Sharding* sharding, std::vector<at::Tensor> parts);

// `mesh` is that of the sharding, which has none of its own if it is whole.
at::Tensor to_manual(const at::Tensor& x, const hlo::Sharding* sharding,
                     const hlo::DeviceMesh* mesh);
at::Tensor from_manual(const at::Tensor& parts, const hlo::Sharding* sharding,
                       const hlo::DeviceMesh* mesh, const hlo::Shape& shape);

}  // namespace instep::device
