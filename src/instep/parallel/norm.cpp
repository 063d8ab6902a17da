#include "instep/parallel/norm.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include "instep/collective/ops.h"

namespace instep::parallel {

at::Tensor total_norm(const std::vector<Shards>& shards, double order) {
  TORCH_CHECK_VALUE(order > 0, "The norm of sharded gradients needs a positive norm_type, not ",
                    order, ".");
  const c10::NoGradGuard no_grad;
  const auto norm = [&](const at::Tensor& x) {
    return at::linalg_vector_norm(x.to(c10::promoteTypes(x.scalar_type(), at::kFloat)), order);
  };
  collective::Tensors totals;
  for (const auto& [tensors, groups] : shards) {
    collective::Tensors norms;
    // A pipeline's stage has empty parts of the others' weights, and those have no largest value.
    for (const at::Tensor& x : tensors) {
      if (x.numel() > 0) norms.push_back(norm(x));
    }
    if (norms.empty()) norms.push_back(norm(tensors[0].new_zeros({1})));
    at::Tensor total = norm(at::stack(norms));
    // A norm of norms serves every order, and gives all the ranks the same bits.
    for (const collective::Group& group : groups)
      total = norm(collective::all_gather({total}, 0, group)[0]);
    totals.push_back(total);
  }
  return norm(at::stack(totals));
}

}  // namespace instep::parallel
