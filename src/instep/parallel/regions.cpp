#include "instep/parallel/regions.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/custom_function.h>

#include "instep/collective/run.h"
#include "instep/device/descent.h"
#include "instep/device/generator.h"
#include "instep/parallel/activations/split.h"
#include "instep/parallel/partial_gradients.h"

namespace instep::parallel {
namespace {

using collective::Group;
using collective::Kind;
using collective::Replica;
using collective::Tensors;
using torch::autograd::AutogradContext;

using Extent = graph::Lineage::Extent;

// Each is the derivative of its neighbour.
enum class Map : uint8_t {
  kCopy = 0,
  kReduce = 1,
  kScatter = 2,
  kGather = 3,
  kTake = 4,
  kShow = 5
};

at::Tensor sum_over(const at::Tensor& x, Place place, const Group& group) {
  const bool stays_split = place.run > 0;
  const at::Tensor sum =
      collective::run({.name = "a tensor group's sum",
                       .kind = stays_split ? Kind::kReduceScatter : Kind::kAllReduce,
                       .group = group,
                       .split_dim = place.dim},
                      {x})[0];
  return stays_split ? shown_whole(sum, place, group) : sum;
}

at::Tensor indices_of_own_run(const at::Tensor& x, int64_t run, const Group& group) {
  // Indices, unlike an offset, are data: every rank runs the same program.
  return at::arange(run, x.options().dtype(at::kLong)) + own_rank(x, group) * run;
}

// Padding comes out as zeros.
at::Tensor taken(const at::Tensor& x, Place place, const Group& group) {
  const at::Tensor part = own_part(x, place, group);
  if (place.run * std::ssize(group) == place.period) return part.clone();
  return part.masked_fill(indices_of_own_run(x, place.run, group).ge(place.period), 0);
}

at::Tensor compute(const at::Tensor& x, Map map, Place place, const Group& group) {
  switch (map) {
    case Map::kCopy:
      device::join(x);  // It is about to meet what differs among the members.
      return x;
    case Map::kReduce:
      return sum_over(x, place, group);
    case Map::kScatter:
      return x.index_select(place.dim,
                            indices_of_own_run(x, x.size(place.dim) / std::ssize(group), group));
    case Map::kTake:
      return taken(x, place, group);
    case Map::kShow:
      return shown_whole(x.clone(), place, group);
    case Map::kGather:
      break;
  }
  return collective::run({.name = "a tensor group's gather",
                          .kind = Kind::kAllGather,
                          .group = group,
                          .join_dim = place.dim},
                         {x})[0];
}

at::Tensor mapped(const at::Tensor& x, Map map, Place place, const Group& group);

struct Mapping : torch::autograd::Function<Mapping> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, Map map, Place place,
                            const Group& group) {
    context->saved_data["derivative"] = static_cast<int64_t>(map) ^ 1;
    context->saved_data["place"] = std::vector{place.dim, place.run, place.period};
    context->saved_data["group"] = group;
    return compute(x, map, place, group);
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): autograd's signature.
  static Tensors backward(AutogradContext* context, Tensors grads) {
    auto& saved = context->saved_data;
    const std::vector<int64_t> place = saved["place"].toIntVector();
    return {mapped(grads[0], static_cast<Map>(saved["derivative"].toInt()),
                   Place{place[0], place[1], place[2]}, saved["group"].toIntVector()),
            {},
            {},
            {}};
  }
};

Group resolved(const at::Tensor& x, const Group& group, std::string_view call) {
  return collective::resolve(group, Replica::of(x), call);
}

Group resolved_for_layer(const at::Tensor& x, const Group& group) {
  return resolved(x, group, "a tensor-parallel layer");
}

at::Tensor mapped(const at::Tensor& x, Map map, Place place, const Group& group) {
  if (group.size() == 1) return x;
  at::Tensor y = Mapping::apply(x, map, place, group);
  mark(y, static_cast<int>(map) % 2 == 0 ? Side::kOwn : Side::kOutside);
  return y;
}

// The place of a sum. One that is not split has no run.
Place place_of_sum(const at::Tensor& x, bool by_tokens, const Group& group) {
  const int64_t ranks = std::ssize(group);
  if (!by_tokens || !x.is_xla() || x.dim() < 2 || x.size(-2) % ranks != 0) return {};
  return {.dim = x.dim() - 2, .run = x.size(-2) / ranks, .period = x.size(-2)};
}

void set_extent(const at::Tensor& x, Extent extent) {
  if (!x.is_xla()) return;
  const at::Tensor held = held_part(x);
  graph::Lineage lineage = device::lineage_of(held);
  lineage.extent = extent;
  device::set_lineage(held, lineage);
}

void refuse_whole(const at::Tensor& x, const Group& group, std::string_view call) {
  TORCH_CHECK_VALUE(
      group.size() == 1 || !is_whole_of_parts(x), call,
      " takes this replica's part, but this tensor already stands for the whole. Leave "
      "the call out, or for a column's own features, use \"column_local\" in the plan.");
}

}  // namespace

int64_t own_rank(const at::Tensor& x, const Group& group) {
  return collective::rank_in(resolved_for_layer(x, group), Replica::of(x));
}

at::Tensor copy_to_region(const at::Tensor& x, const Group& group) {
  const Group members = resolved(x, group, "copy_to_region");
  if (members.size() == 1) return x;
  // A clone would share its value with `x`, and so the mark.
  at::Tensor copy = at::stack({mapped(x, Map::kCopy, {}, members)}).squeeze(0);
  mark_own_part(copy);
  return copy;
}

at::Tensor reduce_from_region(const at::Tensor& x, const Group& group) {
  const Group members = resolved(x, group, "reduce_from_region");
  refuse_whole(x, members, "reduce_from_region");
  return mapped(x, Map::kReduce, {}, members);
}

at::Tensor scatter_to_region(const at::Tensor& x, int64_t dim, const Group& group) {
  const Group members = resolved(x, group, "scatter_to_region");
  TORCH_CHECK_VALUE(x.size(dim) % std::ssize(members) == 0, "scatter_to_region: dim ", dim,
                    " of shape ", x.sizes(), " does not divide among ", members.size(),
                    " replicas. Pad it to a multiple of ", members.size(), ".");
  at::Tensor part = mapped(x, Map::kScatter, {.dim = c10::maybe_wrap_dim(dim, x.dim())}, members);
  if (members.size() > 1) mark_own_part(part);
  return part;
}

at::Tensor gather_from_region(const at::Tensor& x, int64_t dim, const Group& group) {
  const Group members = resolved(x, group, "gather_from_region");
  refuse_whole(x, members, "gather_from_region");
  return mapped(x, Map::kGather, {.dim = c10::maybe_wrap_dim(dim, x.dim(), /*wrap_scalar=*/false)},
                members);
}

at::Tensor with_summed_gradient(const at::Tensor& x, bool by_tokens, const Group& group) {
  const Group members = resolved_for_layer(x, group);
  return mapped(x, Map::kCopy, place_of_sum(x, by_tokens, members), members);
}

at::Tensor summed(const at::Tensor& x, bool by_tokens, const Group& group) {
  const Group members = resolved_for_layer(x, group);
  at::Tensor sum = mapped(x, Map::kReduce, place_of_sum(x, by_tokens, members), members);
  if (by_tokens) set_extent(sum, Extent::kWholeOfParts);
  return sum;
}

at::Tensor as_whole_features(const at::Tensor& x, int64_t features, int64_t parts,
                             const Group& group) {
  const Group members = resolved_for_layer(x, group);
  if (members.size() > 1) set_extent(x, Extent::kWholeOfParts);
  return mapped(x, Map::kShow,
                {.dim = x.dim() - 1, .run = x.size(-1) / parts, .period = features / parts},
                members);
}

at::Tensor own_features(const at::Tensor& x, const Group& group) {
  const Group members = resolved_for_layer(x, group);
  const int64_t run = (x.size(-1) + std::ssize(members) - 1) / std::ssize(members);
  return mapped(x, Map::kTake, {.dim = x.dim() - 1, .run = run, .period = x.size(-1)}, members);
}

void mark_own_part(const at::Tensor& x) { set_extent(x, Extent::kOwnPart); }

bool is_whole_of_parts(const at::Tensor& x) {
  return x.is_xla() && device::lineage_of(held_part(x)).extent == Extent::kWholeOfParts;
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
