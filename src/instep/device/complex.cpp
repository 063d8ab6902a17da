#include "instep/device/complex.h"

#include <algorithm>
#include <map>
#include <numeric>

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ScalarOps.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include "instep/device/copy.h"
#include "instep/device/fourier.h"
#include "instep/device/ivalues.h"

namespace instep::device {
namespace {

using Given = std::span<const c10::IValue>;

// Undefined if it cannot take these arguments.
using ComplexRule = at::Tensor (*)(const c10::OperatorHandle&, Given);

struct Parts {
  static Parts of(const at::Tensor& x) {
    if (!x.is_complex()) return {x, at::zeros({}, x.options())};
    const at::Tensor pairs = at::view_as_real(x.is_conj() ? x._conj() : x);
    const at::Tensor imaginary = pairs.select(-1, 1);
    return {pairs.select(-1, 0), x.is_conj() ? imaginary.neg() : imaginary};
  }

  // With its dimensions in memory in the real part's order, which real ops choose as eager's would.
  at::Tensor joined() const {
    const auto shape = at::infer_size(real.sizes(), imaginary.sizes());
    const auto strides = at::infer_dense_strides(shape, real.expand(shape).strides());
    std::vector<int64_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    const std::vector<int64_t> places = order;
    std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return strides[dim]; });
    const auto laid = [&](const at::Tensor& x) { return x.expand(shape).permute(order); };
    return at::view_as_complex(at::stack({laid(real), laid(imaginary)}, -1)).movedim(places, order);
  }

  at::Tensor size() const { return real.hypot(imaginary); }
  Parts conjugate() const { return {real, imaginary.neg()}; }
  Parts times(const at::Tensor& x) const { return {real.mul(x), imaginary.mul(x)}; }
  Parts over(const at::Tensor& x) const { return {real.div(x), imaginary.div(x)}; }
  Parts unless(const at::Tensor& is_other, const Parts& other) const {
    return {other.real.where(is_other, real), other.imaginary.where(is_other, imaginary)};
  }
  Parts turned_by(const at::Tensor& angle) const {
    return {real.mul(angle.cos()), real.mul(angle.sin())};
  }

  at::Tensor real;
  at::Tensor imaginary;
};

// `multiply` is a product of real tensors.
template <class Multiply>
Parts product_of(const Parts& a, const Parts& b, Multiply multiply) {
  return {multiply(a.real, b.real).sub(multiply(a.imaginary, b.imaginary)),
          multiply(a.real, b.imaginary).add(multiply(a.imaginary, b.real))};
}

Parts operator*(const Parts& a, const Parts& b) {
  return product_of(a, b, std::mem_fn<at::Tensor(const at::Tensor&) const>(&at::Tensor::mul));
}

// Smith's way, as in eager mode: the divisor's square might overflow.
Parts operator/(const Parts& a, const Parts& b) {
  const at::Tensor is_steep = b.imaginary.abs().gt(b.real.abs());
  const Parts top = a.unless(is_steep, {a.imaginary, a.real.neg()});
  const Parts bottom = b.unless(is_steep, {b.imaginary, b.real.neg()});
  const at::Tensor slope = bottom.imaginary.div(bottom.real);
  return Parts{top.real.add(top.imaginary.mul(slope)), top.imaginary.sub(top.real.mul(slope))}
      .over(bottom.real.add(bottom.imaginary.mul(slope)))
      .unless(bottom.real.eq(0), a.over(bottom.real.abs()));
}

at::Tensor exponential_of(const Parts& z) {
  const at::Tensor root = z.real.mul(0.5).exp();  // Its square may overflow where a part does not.
  const Parts turned = Parts{root}.turned_by(z.imaginary).times(root);
  const at::Tensor zero = at::zeros({}, root.options());
  return Parts{turned.real, z.imaginary.where(z.imaginary.eq(0), turned.imaginary)}
      .unless(root.eq(0), {zero, zero})
      .joined();
}

at::Tensor logarithm_of(const Parts& z) {
  const at::Tensor large = z.real.abs().maximum(z.imaginary.abs());
  const at::Tensor small = z.real.abs().minimum(z.imaginary.abs());
  // Near the unit circle, the size has too few digits left.
  const at::Tensor near = large.sub(1).mul(large.add(1)).add(small.square()).log1p().mul(0.5);
  return Parts{near.where(large.sub(1).abs().lt(0.5), z.size().log()), z.imaginary.atan2(z.real)}
      .joined();
}

at::Tensor as_operand(const c10::IValue& x) {
  return x.isTensor() ? x.toTensor() : at::native::wrapped_scalar_tensor(x.toScalar());
}

// Those of an operand, on the device of `like`, and in its precision.
Parts parts_like(const c10::IValue& value, const at::Tensor& like) {
  const Parts parts = Parts::of(as_operand(value));
  const auto options = like.options().dtype(c10::toRealValueType(like.scalar_type()));
  return {parts.real.to(options), parts.imaginary.to(options)};
}

// The first two arguments, promoted.
std::pair<Parts, Parts> both(Given given) {
  const at::Tensor a = as_operand(given[0]);
  const at::Tensor b = as_operand(given[1]);
  const at::Tensor like =
      at::empty({0}, (a.is_xla() ? a : b).options().dtype(at::result_type(a, b)));
  return {parts_like(a, like), parts_like(b, like)};
}

at::Tensor call_with(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  op.callBoxed(stack);
  return stack[0].toTensor();
}

// For an op that treats the two parts alike, with real numbers as its other arguments.
at::Tensor on_each_part(const c10::OperatorHandle& op, Given given) {
  std::array<torch::jit::Stack, 2> stacks;
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::IValue& value = given[i];
    const std::string& name = op.schema().arguments()[i].name();
    bool suits = !value.isComplexDouble() && (name != "dtype" || value.isNone());
    if (name != "condition" && name != "index" && name != "indices") {
      for_each_tensor(given.subspan(i, 1), [&](const at::Tensor& x) {
        suits &= x.is_complex() || x.is_floating_point();
      });
    }
    if (!suits) return {};
    for (const int part : {0, 1}) {
      stacks[part].push_back(map_tensors(value, [&](const at::Tensor& x) {
        if (!x.is_complex() && !x.is_floating_point()) return x;
        return part == 0 ? Parts::of(x).real : Parts::of(x).imaginary.expand(x.sizes());
      }));
    }
  }
  return Parts{call_with(op, stacks[0]), call_with(op, stacks[1])}.joined();
}

template <int kSign>
at::Tensor sum_of_two(const c10::OperatorHandle& /*op*/, Given given) {
  const auto is_bool = [](const c10::IValue& x) { return as_operand(x).dtype() == at::kBool; };
  if (given[2].isComplexDouble() || (kSign < 0 && std::ranges::any_of(given, is_bool))) return {};
  const auto [a, b] = both(given);
  const double factor = kSign * given[2].toScalar().toDouble();
  return Parts{a.real.add(b.real, factor), a.imaginary.add(b.imaginary, factor)}.joined();
}

at::Tensor matrix_product(const c10::OperatorHandle& op, Given given) {
  if (given[0].toTensor().dtype() != given[1].toTensor().dtype()) return {};
  const auto [a, b] = both(given);
  return product_of(a, b,
                    [&](const at::Tensor& x, const at::Tensor& y) { return call_with(op, {x, y}); })
      .joined();
}

template <auto kFormula>
at::Tensor of_one(const c10::OperatorHandle& /*op*/, Given given) {
  return kFormula(Parts::of(given[0].toTensor()));
}

template <auto kFormula>
at::Tensor of_two(const c10::OperatorHandle& /*op*/, Given given) {
  if (given.size() != 2) return {};
  const auto [a, b] = both(given);
  return kFormula(a, b).joined();
}

template <auto kFormula>
at::Tensor of_two_reals(const c10::OperatorHandle& /*op*/, Given given) {
  const at::Tensor& a = given[0].toTensor();
  const at::Tensor& b = given[1].toTensor();
  if (a.dtype() != b.dtype() || !a.is_floating_point() || a.element_size() < 4) return {};
  return kFormula(a, b).joined();
}

template <auto kTransform>
at::Tensor transformed(const c10::OperatorHandle& /*op*/, Given given) {
  const at::Tensor& x = given[0].toTensor();
  if (x.numel() == 0 || c10::elementSize(c10::toRealValueType(x.scalar_type())) < 4) return {};
  return kTransform(x, given[1].toIntVector(), given[2].toInt(), given[3].toScalar().toLong());
}

// By the op's name, without the underscore of its form in place.
const std::map<std::string_view, ComplexRule>& complex_rules() {
  static const std::map<std::string_view, ComplexRule> rules{
      {"add", sum_of_two<1>},
      {"sub", sum_of_two<-1>},
      {"mul", of_two<[](const Parts& a, const Parts& b) { return a * b; }>},
      {"div", of_two<[](const Parts& a, const Parts& b) { return a / b; }>},
      {"mm", matrix_product},
      {"bmm", matrix_product},
      {"abs", of_one<[](const Parts& z) { return z.size(); }>},
      {"angle", of_one<[](const Parts& z) { return z.imaginary.atan2(z.real); }>},
      {"conj_physical", of_one<[](const Parts& z) { return z.conjugate().joined(); }>},
      {"exp", of_one<exponential_of>},
      {"log", of_one<logarithm_of>},
      {"sgn", of_one<[](const Parts& z) {
         return z.over(z.size().masked_fill(z.size().eq(0), 1)).joined();
       }>},
      {"complex",
       of_two_reals<[](const at::Tensor& a, const at::Tensor& b) { return Parts{a, b}; }>},
      {"polar", of_two_reals<[](const at::Tensor& a, const at::Tensor& b) {
         return Parts{a}.turned_by(b);
       }>},
      {"_fft_c2c", transformed<transform_complex>},
      {"_fft_r2c", transformed<transform_real>},
      {"_fft_c2r", transformed<transform_to_real>},
      {"cat", on_each_part},
      {"flip", on_each_part},
      {"gather", on_each_part},
      {"index", on_each_part},
      {"index_select", on_each_part},
      {"mean", on_each_part},
      {"neg", on_each_part},
      {"roll", on_each_part},
      {"sum", on_each_part},
      {"where", on_each_part},
      {"constant_pad_nd",
       [](const c10::OperatorHandle& op, Given given) {
         return given[2].toScalar().equal(0) ? on_each_part(op, given) : at::Tensor();
       }},
  };
  return rules;
}

// What copy_, fill_ and zero_ do.
bool assign(const at::Tensor& destination, const c10::IValue& source) {
  if (!destination.is_complex()) return false;
  Parts parts = parts_like(source, destination);
  if (destination.is_conj()) parts = parts.conjugate();
  const at::Tensor plain = destination.is_conj() ? destination._conj() : destination;
  copy(at::view_as_real(plain), at::view_as_real(parts.joined()));
  return true;
}

bool can_fill(const at::Tensor& destination, const c10::IValue& source) {
  if (source.isTensor()) return source.toTensor().dim() == 0;
  return destination.dtype() != at::kComplexFloat ||
         !c10::overflows<c10::complex<float>>(source.toScalar().toComplexDouble());
}

bool suits_parts(std::string_view name, Given given) {
  bool is_complex = name == "complex" || name == "polar" || name == "_fft_r2c" ||
                    std::ranges::any_of(given, &c10::IValue::isComplexDouble);
  bool is_usable = true;
  for_each_tensor(given, [&](const at::Tensor& x) {
    is_complex |= x.is_complex();
    is_usable &= (x.is_xla() || x.dim() == 0) && !x.is_neg() && x.scalar_type() != at::kComplexHalf;
  });
  return is_complex && is_usable;
}

// The op's result, which is `destination` if there is one.
at::Tensor apply_rule(const c10::OperatorHandle& op, std::string_view name, Given given,
                      const at::Tensor& destination, bool is_out) {
  if (name == "fill" && !can_fill(given[0].toTensor(), given[1])) return {};
  if (name == "copy" || name == "fill" || name == "zero") {
    const bool is_done =
        destination.defined() && assign(destination, name == "zero" ? c10::IValue(0) : given[1]);
    return is_done ? destination : at::Tensor();
  }
  const auto rule = complex_rules().find(name);
  if (rule == complex_rules().end()) return {};
  const bool calls_op = rule->second == on_each_part || rule->second == matrix_product;
  if (calls_op && destination.defined()) return {};
  at::Tensor result = rule->second(op, given.first(given.size() - (is_out ? 1 : 0)));
  if (!result.defined() || !destination.defined()) return result;
  const bool may_cast = !is_out && result.is_complex() && destination.is_complex();
  if (!may_cast && result.dtype() != destination.dtype()) return {};
  if (is_out) resize_output(destination, result);
  if (result.sizes() != destination.sizes()) return {};
  copy(destination, result);
  return destination;
}

}  // namespace

bool run_on_real_parts(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Given given = std::span(stack).last(schema.arguments().size());
  std::string_view name = schema.name();
  name.remove_prefix(name.find("::") + 2);
  const bool is_in_place = name.ends_with('_');
  name.remove_suffix(is_in_place ? 1 : 0);
  if (schema.returns().size() != 1 || given.empty() || !suits_parts(name, given)) return false;
  const bool is_out = schema.arguments().back().is_out();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  const c10::IValue& written = is_out ? given.back() : given[0];
  const at::Tensor destination =
      (is_out || is_in_place) && written.isTensor() ? written.toTensor() : at::Tensor();
  if (destination.defined() && complex_rules().contains(name)) {
    for_each_tensor(given,
                    [&](const at::Tensor& x) { at::assert_no_partial_overlap(destination, x); });
  }
  at::Tensor result;
  try {
    result = apply_rule(op, name, given, destination, is_out);
  } catch (const c10::Error&) {
    return false;  // The CPU raises eager's own error.
  }
  if (!result.defined()) return false;
  torch::jit::drop(stack, given.size());
  stack.emplace_back(std::move(result));
  return true;
}

}  // namespace instep::device
