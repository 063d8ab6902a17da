#include "instep/parallel/regions.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <torch/csrc/autograd/custom_function.h>

#include "instep/collective/run.h"
#include "instep/device/generator.h"
#include "instep/parallel/partial_gradients.h"

namespace instep::parallel {
namespace {

using collective::Group;
using collective::Kind;
using collective::Replica;
using collective::Tensors;
using torch::autograd::AutogradContext;

// Each is the derivative of its neighbour.
enum class Map : uint8_t { kCopy = 0, kReduce = 1, kScatter = 2, kGather = 3 };

at::Tensor compute(const at::Tensor& x, Map map, int64_t dim, const Group& group) {
  if (map == Map::kCopy) return x;
  if (map == Map::kScatter) {
    // Indices, unlike an offset, are data: every rank runs the same program.
    const int64_t part = x.size(dim) / std::ssize(group);
    return x.index_select(
        dim, at::arange(part, x.options().dtype(at::kLong)) + own_rank(x, group) * part);
  }
  const bool sums = map == Map::kReduce;
  return collective::run({.name = sums ? "a tensor group's sum" : "a tensor group's gather",
                          .kind = sums ? Kind::kAllReduce : Kind::kAllGather,
                          .group = group,
                          .join_dim = dim},
                         {x})[0];
}

struct Mapping : torch::autograd::Function<Mapping> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, Map map, int64_t dim,
                            const Group& group) {
    context->saved_data["derivative"] = static_cast<int64_t>(map) ^ 1;
    context->saved_data["dim"] = dim;
    context->saved_data["group"] = group;
    return compute(x, map, dim, group);
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): autograd's signature.
  static Tensors backward(AutogradContext* context, Tensors grads) {
    auto& saved = context->saved_data;
    return {apply(grads[0], static_cast<Map>(saved["derivative"].toInt()), saved["dim"].toInt(),
                  saved["group"].toIntVector()),
            {},
            {},
            {}};
  }
};

Group resolved(const at::Tensor& x, const Group& group, std::string_view call) {
  return collective::resolve(group, Replica::of(x), call);
}

at::Tensor mapped(const at::Tensor& x, Map map, int64_t dim, const Group& group) {
  if (group.size() == 1) return x;
  at::Tensor y = Mapping::apply(x, map, dim, group);
  mark(y, map == Map::kCopy || map == Map::kScatter ? Side::kOwn : Side::kOutside);
  return y;
}

}  // namespace

int64_t own_rank(const at::Tensor& x, const Group& group) {
  return collective::rank_in(resolved(x, group, "a tensor-parallel layer"), Replica::of(x));
}

at::Tensor copy_to_region(const at::Tensor& x, const Group& group) {
  return mapped(x, Map::kCopy, 0, resolved(x, group, "copy_to_region"));
}

at::Tensor reduce_from_region(const at::Tensor& x, const Group& group) {
  return mapped(x, Map::kReduce, 0, resolved(x, group, "reduce_from_region"));
}

at::Tensor scatter_to_region(const at::Tensor& x, int64_t dim, const Group& group) {
  const Group members = resolved(x, group, "scatter_to_region");
  TORCH_CHECK_VALUE(x.size(dim) % std::ssize(members) == 0, "scatter_to_region: dim ", dim,
                    " of shape ", x.sizes(), " does not divide among ", members.size(),
                    " replicas. Pad it to a multiple of ", members.size(), ".");
  return mapped(x, Map::kScatter, c10::maybe_wrap_dim(dim, x.dim()), members);
}

at::Tensor gather_from_region(const at::Tensor& x, int64_t dim, const Group& group) {
  return mapped(x, Map::kGather, c10::maybe_wrap_dim(dim, x.dim(), /*wrap_scalar=*/false),
                resolved(x, group, "gather_from_region"));
}

void draw_apart(bool apart, const Group& group) {
  // The low bits count the draws, which the members make in step. The high ones are ours.
  constexpr uint64_t kCountBits = 48;
  const Replica& replica = Replica::current();
  const Group members = collective::resolve(group, replica, "a tensor-parallel layer");
  if (members.size() == 1) return;
  const uint64_t lane = apart ? collective::rank_in(members, replica) + 1 : 0;
  at::Generator generator = device::default_generator(replica.index());
  const std::scoped_lock lock(generator.mutex());
  generator.set_offset(generator.get_offset() % (uint64_t{1} << kCountBits) | lane << kCountBits);
}

}  // namespace instep::parallel
