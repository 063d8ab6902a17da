// The ops with which `fully_shard` packs a module's weights and gradients for one collective.

#include <ATen/ops/_chunk_cat.h>
#include <ATen/ops/cat.h>
#include <torch/library.h>

namespace instep::device {
namespace {

// PyTorch gathers in place, from this rank's part of the output. A tensor apart spares a copy, and
// keeps the rank out of the program.
std::tuple<at::Tensor, at::Tensor> all_gather_copy_in(at::TensorList inputs,
                                                      const at::Tensor& output,
                                                      at::IntArrayRef /*sizes*/, int64_t /*count*/,
                                                      int64_t /*rank*/) {
  std::vector<at::Tensor> parts;
  for (const at::Tensor& x : inputs) parts.push_back(x.detach().to(output.options()));
  return {at::cat(parts), output};
}

void split_with_sizes_copy(const at::Tensor& gathered, at::IntArrayRef sizes, int64_t dim,
                           at::TensorList outputs) {
  const std::vector<at::Tensor> parts = gathered.split_with_sizes(sizes, dim);
  for (size_t i = 0; i < parts.size(); ++i) outputs.at(i).copy_(parts[i]);
}

void chunk_cat(at::TensorList tensors, int64_t dim, int64_t chunks, at::Tensor& output) {
  output.copy_(at::_chunk_cat(tensors, dim, chunks));
}

}  // namespace

TORCH_LIBRARY_IMPL(fsdp, XLA, library) {
  library.impl("all_gather_copy_in", all_gather_copy_in);
  library.impl("split_with_sizes_copy", split_with_sizes_copy);
  library.impl("chunk_cat", chunk_cat);
}

}  // namespace instep::device
