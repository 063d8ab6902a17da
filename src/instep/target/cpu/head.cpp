#include "instep/target/cpu/head.h"

#include <algorithm>

#include "instep/base/processor.h"
#include "instep/graph/rewrite.h"
#include "instep/hlo/custom_call.h"
#include "instep/interpreter/fragments.h"
#include "instep/target/cpu/kernel_call.h"

namespace instep::target {
namespace {

using Operand = KernelCall::Operand;

constexpr int64_t kFewestBytes = int64_t{16} << 20U;
// A gradient that must wait for the loss costs the first product again.
constexpr int64_t kFewestBytesToRecompute = int64_t{256} << 20U;

// The calls that one kernel can replace. Those that do not exist are -1.
class Head {
 public:
  Head(const graph::Program& program, const graph::Flow& flow, int loss)
      : program_(program), flow_(flow), loss_(loss) {}

  bool find() {
    const auto loss = kernel_at(loss_, "label_log_probability");
    if (!loss) return false;
    const Operand& logits = loss->operands[0];
    rows_ = logits.view.sizes[0];
    classes_ = logits.view.sizes[1];
    labels_ = loss->operands[1];
    bytes_ = flow_.types[logits.array]->bytes();
    if (!is_whole(logits, false) || !find_product(logits.array)) return false;
    const std::vector<int> readers = readers_of(logits.array);
    if (readers == std::vector{loss_}) return true;
    return readers.size() == 2 && readers[0] == loss_ && find_backward(readers[1], logits.array);
  }

  // Empty if it would not pay, or if a gradient's operand comes too late.
  std::vector<graph::Rewritten> rewritten() const {
    std::vector<bool> is_early(program_.calls.size());
    const bool is_one_pass = backward_ < 0 || can_hoist(backward_operands(), is_early);
    if (!is_one_pass) is_early.assign(is_early.size(), false);
    const auto is_late = [&](int array) { return array >= flow_.first_result[backward_]; };
    if (!is_one_pass &&
        (bytes_ < kFewestBytesToRecompute || std::ranges::any_of(backward_operands(), is_late))) {
      return {};
    }
    std::vector<graph::Rewritten> calls;
    for (int call = 0; call < std::ssize(program_.calls); ++call) {
      if (call == loss_) {
        for (size_t early = call; early < is_early.size(); ++early) {
          if (is_early[early]) calls.push_back({early});
        }
        calls.push_back(fused(loss_, is_one_pass && backward_ >= 0));
      } else if (call == backward_ && !is_one_pass) {
        calls.push_back(fused(backward_, true));
      } else if (!is_early[call] && std::ranges::count(replaced_, call) == 0) {
        calls.push_back({static_cast<size_t>(call)});
      }
    }
    return calls;
  }

 private:
  struct Gradient {
    HeadGradient kind;
    Operand other;
    int result;
  };

  std::optional<KernelCall> kernel_at(int call, std::string_view name) const {
    return call < 0 ? std::nullopt : KernelCall::of(program_, flow_, call, name);
  }
  int maker_of(int array) const {
    const auto next = std::ranges::upper_bound(flow_.first_result, array);
    return static_cast<int>(next - flow_.first_result.begin()) - 1;
  }
  // With -1 first, if the program keeps it.
  std::vector<int> readers_of(int array) const {
    std::vector<int> readers(flow_.output[array] >= 0 ? 1 : 0, -1);
    for (int call = maker_of(array) + 1; call <= flow_.last_reader[array]; ++call)
      readers.insert(readers.end(), std::ranges::count(flow_.operands(call), array), call);
    return readers;
  }

  bool is_whole(const Operand& x, bool is_transposed) const {
    using Pair = std::array<int64_t, 2>;
    return x.view.offset == 0 &&
           hlo::element_count(flow_.types[x.array]->shape) == rows_ * classes_ &&
           std::ranges::equal(x.view.sizes,
                              is_transposed ? Pair{classes_, rows_} : Pair{rows_, classes_}) &&
           std::ranges::equal(x.view.strides,
                              is_transposed ? Pair{1, classes_} : Pair{classes_, 1});
  }

  // Only the tuned kernel's sums keep their bits in bands.
  bool is_tuned(const KernelCall& product, int call) const {
    const auto left = product.operands[0].view.sizes;
    const std::optional format = hlo::float_format(dtype_);
    return left.size() == 2 && program_.calls[call]->results[0].dtype == dtype_ &&
           flow_.types[product.operands[0].array]->dtype == dtype_ && format &&
           takes_product(*format, left[0], left[1], product.operands[1].view.sizes[1]);
  }

  bool find_product(int logits) {
    int call = maker_of(logits);
    if (call >= 0 && flow_.types[logits]->dtype == hlo::DType::kF32 &&
        is_conversion(*program_.calls[call])) {
      if (readers_of(flow_.operands(call)[0]) != std::vector{call} || flow_.output[logits] >= 0)
        return false;
      replaced_.push_back(call);
      call = maker_of(flow_.operands(call)[0]);
    }
    const auto product = kernel_at(call, "matmul");
    if (!product) return false;
    dtype_ = program_.calls[call]->results[0].dtype;
    factors_ = product->operands;
    replaced_.push_back(call);
    const hlo::KernelView& bias = factors_[2].view;
    return is_tuned(*product, call) &&
           program_.calls[call]->results[0].shape == hlo::Shape{rows_, classes_} &&
           (factors_[2].array < 0 || std::ranges::equal(bias.sizes, std::array{classes_}));
  }

  bool find_backward(int call, int logits) {
    const auto backward = kernel_at(call, "label_log_probability_backward");
    if (!backward || backward->operands[0].array != logits ||
        !is_whole(backward->operands[0], false) || backward->operands[1].array != labels_.array) {
      return false;
    }
    backward_ = call;
    grad_ = backward->operands[2];
    replaced_.push_back(call);
    int grad = flow_.first_result[call];
    if (flow_.types[grad]->dtype != dtype_) {
      const std::vector<int> readers = readers_of(grad);
      if (readers.size() != 1 || readers[0] < 0 || !is_conversion(*program_.calls[readers[0]]))
        return false;
      replaced_.push_back(readers[0]);
      grad = flow_.first_result[readers[0]];
    }
    return flow_.types[grad]->dtype == dtype_ &&
           std::ranges::all_of(readers_of(grad),
                               [&](int each) { return find_gradient(each, grad); });
  }

  bool find_gradient(int call, int grad) {
    if (call < 0 || std::ranges::count(replaced_, call) > 0) return false;
    replaced_.push_back(call);
    const int result = flow_.first_result[call];
    if (const auto sum = kernel_at(call, "sum_channels")) {
      gradients_.push_back({HeadGradient::kBias, {}, result});
      const hlo::KernelView& view = sum->operands[0].view;
      return view.offset == 0 && view.strides[0] == classes_ &&
             flow_.types[result]->dtype == dtype_ &&
             std::ranges::equal(view.sizes, hlo::Shape{rows_, classes_, 1});
    }
    const auto product = kernel_at(call, "matmul");
    if (!product || !is_tuned(*product, call) || product->operands[2].array >= 0) return false;
    const bool is_left = product->operands[0].array == grad;
    const Operand& own = product->operands[is_left ? 0 : 1];
    const bool is_transposed = is_whole(own, true);
    const HeadGradient kind =
        is_left
            ? (is_transposed ? HeadGradient::kClasses : HeadGradient::kRows)
            : (is_transposed ? HeadGradient::kRowsTransposed : HeadGradient::kClassesTransposed);
    gradients_.push_back({kind, product->operands[is_left ? 1 : 0], result});
    return is_transposed || is_whole(own, false);
  }

  std::vector<int> backward_operands() const {
    std::vector<int> arrays{grad_.array};
    for (const Gradient& each : gradients_) arrays.push_back(each.other.array);
    return arrays;
  }

  // Marks the calls that must move up, so that those arrays are there before the loss.
  bool can_hoist(std::vector<int> arrays, std::vector<bool>& is_early) const {
    while (!arrays.empty()) {
      const int call = maker_of(arrays.back());
      arrays.pop_back();
      if (std::ranges::count(replaced_, call) > 0 || call == loss_) return false;
      if (call < loss_ || is_early[call]) continue;
      if (program_.calls[call]->has_effect || !program_.calls[call]->checks.empty()) return false;
      is_early[call] = true;
      std::ranges::copy(flow_.operands(call), std::back_inserter(arrays));
    }
    return true;
  }

  // See cpu/head.cpp.
  graph::Rewritten fused(int origin, bool has_gradients) const {
    graph::Rewritten call{.origin = static_cast<size_t>(origin)};
    std::vector<Operand> operands = factors_;
    operands.insert(operands.end(), {labels_, has_gradients ? grad_ : Operand{}});
    const int picked = flow_.first_result[loss_];
    hlo::CustomCall kernel{.target = "instep.head", .results = {*flow_.types[picked]}};
    if (origin == loss_) call.results.push_back(picked);
    hlo::Shape kinds;
    for (const Gradient& each : has_gradients ? gradients_ : std::vector<Gradient>()) {
      kinds.push_back(static_cast<int64_t>(each.kind));
      operands.push_back(each.other);
      call.results.push_back(each.result);
      kernel.results.push_back(*flow_.types[each.result]);
    }
    const int64_t band = most_block_depth(hlo::float_format(dtype_).value_or(Format::kFloat));
    kernel.results.push_back({dtype_, {std::min(rows_, band), classes_}});
    hlo::Builder builder;
    hlo::Shape views;
    graph::Fragment fragment{.op = "instep::head"};
    for (const auto& [array, view] : operands) {
      hlo::KernelView::append(array < 0 ? std::nullopt : std::optional(view), views);
      if (array < 0) continue;
      call.operands.push_back(array);
      kernel.operands.push_back(builder.parameter(*flow_.types[array]));
      fragment.parameters.push_back({graph::Parameter::Kind::kArray, *flow_.types[array]});
    }
    kernel.attributes = {{std::string(hlo::KernelView::kAttribute), views},
                         {"places", hlo::Shape{}},
                         {"gradients", kinds}};
    const hlo::Values all = kernel.emit(builder);
    const hlo::Values results(all.end() - 1 - std::ssize(call.results), all.end() - 1);
    fragment.results = hlo::types_of(results);
    fragment.function = builder.finish(results);
    fragment.runner = interpreter::runner_for(fragment.function);
    call.fragment = graph::intern(std::move(fragment));
    return call;
  }

  const graph::Program& program_;
  const graph::Flow& flow_;
  int loss_;
  int backward_ = -1;
  // All but the loss.
  std::vector<int> replaced_;
  int64_t rows_ = 0;
  int64_t classes_ = 0;
  int64_t bytes_ = 0;
  // Of the products.
  hlo::DType dtype_ = hlo::DType::kF32;
  // The first product's operands, and its bias.
  std::vector<Operand> factors_;
  Operand labels_;
  Operand grad_;
  std::vector<Gradient> gradients_;
};

}  // namespace

void fuse_heads(graph::Step& step) {
  // A fusion takes calls from before its own too, so the search goes backward.
  for (auto call = std::ssize(step.program->calls); call-- > 0;) {
    const graph::Program& program = *step.program;
    const graph::Fragment& fragment = *program.calls[call];
    if (fragment.op != "instep::label_log_probability" ||
        fragment.parameters[0].type.bytes() < kFewestBytes) {
      continue;
    }
    const graph::Flow flow(program);
    Head head(program, flow, static_cast<int>(call));
    if (!head.find()) continue;
    if (const auto calls = head.rewritten(); !calls.empty()) graph::rewrite(step, calls);
    call = std::min(call, std::ssize(step.program->calls));
  }
}

}  // namespace instep::target
