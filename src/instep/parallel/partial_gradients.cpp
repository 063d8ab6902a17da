#include "instep/parallel/partial_gradients.h"

#include <torch/csrc/autograd/functions/utils.h>

#include "instep/parallel/regions.h"

namespace instep::parallel {
namespace {

using collective::Group;
using collective::Tensors;
using torch::autograd::Node;

// A hook, because that is what a node can carry and is freed with it.
struct Mark : torch::autograd::FunctionPostHook {
  explicit Mark(Side where, std::vector<size_t> edges = {}, Group members = {})
      : side(where), leaving(std::move(edges)), group(std::move(members)) {}

  Tensors operator()(const Tensors& grads, const Tensors& /*received*/) override {
    Tensors summed = grads;
    for (const size_t edge : leaving) {
      if (grads[edge].defined()) summed[edge] = reduce_from_region(grads[edge], group);
    }
    return summed;
  }

  Side side;
  std::vector<size_t> leaving;
  Group group;
  // The last copy_to_region of the node's result.
  std::optional<c10::weak_intrusive_ptr<Node>> copy;
};

struct FrozenShard : Node {
  Tensors apply(Tensors&& /*grads*/) override { return {}; }
};

Mark* mark_of(Node& node) {
  for (const auto& hook : node.post_hooks()) {
    if (auto* found = dynamic_cast<Mark*>(hook.get())) return found;
  }
  return nullptr;
}

Side side_of(Node& node, const Group& group) {
  if (const Mark* known = mark_of(node)) return known->side;
  if (node.num_outputs() == 0) return Side::kOutside;  // A leaf, which outlives this pass.

  std::vector<size_t> outside;
  bool inside = false;
  bool trained = false;
  for (size_t edge = 0; edge < node.num_outputs(); ++edge) {
    if (!node.next_edge(edge).is_valid()) continue;
    const Side side = side_of(*node.next_edge(edge).function, group);
    if (side == Side::kOutside) outside.push_back(edge);
    inside |= side != Side::kOutside;
    trained |= side != Side::kInsideFrozen;
  }
  if (!inside) outside.clear();
  const Side side = !inside ? Side::kOutside : trained ? Side::kInside : Side::kInsideFrozen;
  node.add_post_hook(std::make_unique<Mark>(side, std::move(outside), group));
  return side;
}

}  // namespace

void mark(const at::Tensor& x, Side side) {
  if (x.grad_fn()) x.grad_fn()->add_post_hook(std::make_unique<Mark>(side));
}

at::Tensor marked_inside(const at::Tensor& x) {
  if (!c10::GradMode::is_enabled()) return x;
  if (x.requires_grad()) {
    // A write in place replaces a view's history with one that starts from its base.
    mark(x.is_view() ? at::Tensor(x._base()) : x, Side::kInside);
    return x;
  }
  at::Tensor alias = x.detach();
  torch::autograd::set_history(alias, c10::make_intrusive<FrozenShard>());
  mark(alias, Side::kInsideFrozen);
  return alias;
}

at::Tensor brought_inside(const at::Tensor& x, const Group& group) {
  if (!c10::GradMode::is_enabled() || !x.requires_grad()) return x;
  if (settle(x, group) != Side::kOutside) return x;
  Mark* source = x.grad_fn() ? mark_of(*x.grad_fn()) : nullptr;
  const auto earlier = source && source->copy ? source->copy->lock() : nullptr;
  if (earlier && earlier->next_edge(0).input_nr == x.output_nr()) {
    at::Tensor alias = x.detach();
    torch::autograd::impl::set_gradient_edge(alias, {earlier, 0});
    return alias;
  }
  at::Tensor copy = copy_to_region(x, group);
  if (source && !copy.is_same(x)) source->copy.emplace(copy.grad_fn());
  return copy;
}

Side settle(const at::Tensor& x, const Group& group) {
  return c10::GradMode::is_enabled() && x.grad_fn() ? side_of(*x.grad_fn(), group) : Side::kOutside;
}

}  // namespace instep::parallel
