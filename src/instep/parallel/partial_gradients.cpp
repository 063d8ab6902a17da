#include "instep/parallel/partial_gradients.h"

#include <algorithm>
#include <unordered_set>

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/version.h>

#include "instep/parallel/regions.h"

namespace instep::parallel {
namespace {

using collective::Group;
using collective::Tensors;
using torch::autograd::Node;

struct FrozenShard : Node {
  Tensors apply(Tensors&& /*grads*/) override { return {}; }
};

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
using WeakNode = std::weak_ptr<Node>;
auto make_frozen_shard() { return std::make_shared<FrozenShard>(); }
#else
using WeakNode = c10::weak_intrusive_ptr<Node>;
auto make_frozen_shard() { return c10::make_intrusive<FrozenShard>(); }
#endif

// A hook, because that is what a node can carry and is freed with it.
struct Mark : torch::autograd::FunctionPostHook {
  explicit Mark(Side where, std::vector<size_t> edges = {}, Group members = {})
      : side(where), leaving(std::move(edges)), group(std::move(members)) {}

  Tensors operator()(const Tensors& grads, const Tensors& received) override {
    if (!leaving.empty() && c10::GradMode::is_enabled()) mark_derivative(grads, received);
    Tensors totals = grads;
    for (const size_t edge : leaving) {
      if (grads[edge].defined()) totals[edge] = summed(grads[edge], /*by_tokens=*/false, group);
    }
    return totals;
  }

  // Under create_graph, the node's derivative reads the same outside tensors, on nodes of its own.
  void mark_derivative(const Tensors& grads, const Tensors& received) const {
    const auto node = torch::autograd::get_current_node();
    std::unordered_set<const Node*> seen{node.get()};
    for (const auto& edge : node->next_edges()) seen.insert(edge.function.get());
    for (const at::Tensor& x : received) {
      if (x.defined()) seen.insert(x.grad_fn().get());
    }
    std::vector<Node*> pending;
    for (const at::Tensor& x : grads) {
      if (x.defined()) pending.push_back(x.grad_fn().get());
    }
    while (!pending.empty()) {
      Node* const next = pending.back();
      pending.pop_back();
      if (!next || !seen.insert(next).second) continue;
      std::vector<size_t> outside;
      for (size_t edge = 0; edge < next->num_outputs(); ++edge) {
        const auto is_same = [&](size_t own) {
          return node->next_edge(own) == next->next_edge(edge);
        };
        if (std::ranges::any_of(leaving, is_same)) outside.push_back(edge);
        pending.push_back(next->next_edge(edge).function.get());
      }
      if (!outside.empty()) {
        next->add_post_hook(std::make_unique<Mark>(Side::kInside, std::move(outside), group));
      }
    }
  }

  Side side;
  std::vector<size_t> leaving;
  Group group;
  // The last with_summed_gradient of the node's result.
  std::optional<WeakNode> copy;
};

Mark* mark_of(Node& node) {
  for (const auto& hook : node.post_hooks()) {
    if (auto* found = dynamic_cast<Mark*>(hook.get())) return found;
  }
  return nullptr;
}

ShardTest& shard_test() {
  static auto* test = new ShardTest;  // It may hold a Python object, so it is never destroyed.
  return *test;
}

Side side_of(const torch::autograd::Edge& result, const Group& group) {
  Node& node = *result.function;
  if (const Mark* known = mark_of(node)) {
    return known->side == Side::kParameters ? side_of(node.next_edge(result.input_nr), group)
                                            : known->side;
  }
  if (node.num_outputs() == 0) {  // A leaf, which outlives this pass.
    const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(&node);
    return leaf && shard_test() && shard_test()(leaf->variable, group) ? Side::kOwn
                                                                       : Side::kOutside;
  }

  std::vector<size_t> outside;
  bool inside = false;
  bool own = false;
  bool trained = false;
  for (size_t edge = 0; edge < node.num_outputs(); ++edge) {
    if (!node.next_edge(edge).is_valid()) continue;
    const Side side = side_of(node.next_edge(edge), group);
    if (side == Side::kOutside) outside.push_back(edge);
    inside |= side == Side::kInside || side == Side::kInsideFrozen;
    own |= side == Side::kOwn;
    trained |= side != Side::kInsideFrozen;
  }
  Side side = trained ? Side::kInside : Side::kInsideFrozen;
  if (!inside) {
    outside.clear();
    side = own ? Side::kOwn : Side::kOutside;
  }
  node.add_post_hook(std::make_unique<Mark>(side, std::move(outside), group));
  return side;
}

// Where `x` lies: inside if anything that it was computed from does. It arranges the sums.
Side settle(const at::Tensor& x, const Group& group) {
  if (!c10::GradMode::is_enabled() || !x.grad_fn()) return Side::kOutside;
  return side_of(torch::autograd::impl::gradient_edge(x), group);
}

}  // namespace

void recognize_shards_by(ShardTest test) { shard_test() = std::move(test); }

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
  torch::autograd::set_history(alias, make_frozen_shard());
  mark(alias, Side::kInsideFrozen);
  return alias;
}

at::Tensor brought_inside(const at::Tensor& x, bool by_tokens, const Group& group) {
  if (!c10::GradMode::is_enabled() || !x.requires_grad()) return x;
  if (settle(x, group) != Side::kOutside) return x;
  Mark* source = x.grad_fn() ? mark_of(*x.grad_fn()) : nullptr;
  const auto earlier = source && source->copy ? source->copy->lock() : nullptr;
  if (earlier && earlier->next_edge(0).input_nr == x.output_nr()) {
    at::Tensor alias = x.detach();
    torch::autograd::impl::set_gradient_edge(alias, {earlier, 0});
    return alias;
  }
  at::Tensor copy = with_summed_gradient(x, by_tokens, group);
  if (source && !copy.is_same(x)) source->copy.emplace(copy.grad_fn());
  return copy;
}

at::Tensor leaving_region(const at::Tensor& x, const Group& group) {
  return settle(x, group) == Side::kInsideFrozen ? x.detach() : x;
}

}  // namespace instep::parallel
