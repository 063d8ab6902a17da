#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numbers>

#include <ATen/ops/acos_cpu_dispatch.h>
#include <ATen/ops/acosh_cpu_dispatch.h>
#include <ATen/ops/asin_cpu_dispatch.h>
#include <ATen/ops/asinh_cpu_dispatch.h>
#include <ATen/ops/atan2_cpu_dispatch.h>
#include <ATen/ops/atanh_cpu_dispatch.h>
#include <ATen/ops/cos_cpu_dispatch.h>
#include <ATen/ops/cosh_cpu_dispatch.h>
#include <ATen/ops/digamma_cpu_dispatch.h>
#include <ATen/ops/erf_cpu_dispatch.h>
#include <ATen/ops/erfc_cpu_dispatch.h>
#include <ATen/ops/erfinv_cpu_dispatch.h>
#include <ATen/ops/exp_cpu_dispatch.h>
#include <ATen/ops/expm1_cpu_dispatch.h>
#include <ATen/ops/fmod_cpu_dispatch.h>
#include <ATen/ops/lgamma_cpu_dispatch.h>
#include <ATen/ops/log1p_cpu_dispatch.h>
#include <ATen/ops/log_cpu_dispatch.h>
#include <ATen/ops/nextafter_cpu_dispatch.h>
#include <ATen/ops/pow_cpu_dispatch.h>
#include <ATen/ops/sigmoid_cpu_dispatch.h>
#include <ATen/ops/sin_cpu_dispatch.h>
#include <ATen/ops/sinh_cpu_dispatch.h>
#include <ATen/ops/special_i1e_cpu_dispatch.h>
#include <ATen/ops/tan_cpu_dispatch.h>
#include <ATen/ops/tanh_cpu_dispatch.h>

#include "instep/interpreter/elementwise.h"
#include "instep/interpreter/invocation.h"
#include "instep/interpreter/primitives.h"

namespace instep::interpreter {
namespace {

// exp(x) as 2^power * (1 + rest). The activations are built on it, since a call of libtorch costs
// more than a small one does. Branches would keep its loops from being vectorized.
struct Exponential {
  [[gnu::always_inline]] explicit Exponential(float x) {
    constexpr float kRounder = 0x1.8p23F;
    const float shifted = x * std::numbers::log2e_v<float> + kRounder;
    power = std::bit_cast<int32_t>(shifted) - std::bit_cast<int32_t>(kRounder);
    const float whole = shifted - kRounder;
    // ln 2 in two parts, of which the first leaves room for an exact product.
    // NOLINTNEXTLINE(modernize-use-std-numbers)
    const float r = (x - whole * 0.693145751953125F) - whole * 1.42860682e-6F;
    const float tail =
        1.F / 2 +
        r * (1.F / 6 + r * (1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)))));
    rest = r + r * r * tail;
  }

  static float two_to(int32_t n) {
    return std::bit_cast<float>(static_cast<uint32_t>(n + 127) << 23U);
  }

  int32_t power;
  float rest;
};

// By the bits, so that NaN stays NaN.
[[gnu::always_inline]] inline float within(float x, float limit) {
  const auto size = std::bit_cast<int32_t>(std::abs(x));
  const bool is_nan = size > std::bit_cast<int32_t>(std::numeric_limits<float>::infinity());
  const int32_t kept = is_nan ? size : std::min(size, std::bit_cast<int32_t>(limit));
  return std::copysign(std::bit_cast<float>(kept), x);
}

[[gnu::always_inline]] inline float exp_of(float x) {
  const Exponential e(within(x, 110));
  // In two factors, so that the product overflows and underflows where it should.
  const int32_t half = e.power >> 1;
  return (1 + e.rest) * Exponential::two_to(half) * Exponential::two_to(e.power - half);
}

[[gnu::always_inline]] inline float tanh_of(float x) {
  const Exponential e(2 * within(std::abs(x), 10));
  const float scale = Exponential::two_to(e.power);
  const float growth = scale * e.rest + (scale - 1);
  return std::copysign(growth / (growth + 2), x);
}

constexpr auto kExp = [](float x) __attribute__((always_inline)) { return exp_of(x); };
constexpr auto kTanh = [](float x) __attribute__((always_inline)) { return tanh_of(x); };
constexpr auto kLogistic = [](float x)
                               __attribute__((always_inline)) { return 1 / (1 + exp_of(-x)); };
constexpr auto kInverseRoot = [](auto x) { return 1 / std::sqrt(x); };

template <class T>
at::Tensor vector_at(const void* data, int64_t count) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a tensor has no constant form.
  return borrow(const_cast<void*>(data), c10::CppTypeToScalarType<T>::value, {count});
}

template <class T, at::Tensor& (*kKernel)(at::Tensor&, const at::Tensor&)>
void libtorchs(const void* const* operands, void* result, int64_t count) {
  at::Tensor y = vector_at<T>(result, count);
  kKernel(y, vector_at<T>(operands[0], count));
}

template <class T, at::Tensor& (*kKernel)(at::Tensor&, const at::Tensor&, const at::Tensor&)>
void libtorchs_of_two(const void* const* operands, void* result, int64_t count) {
  at::Tensor y = vector_at<T>(result, count);
  kKernel(y, vector_at<T>(operands[0], count), vector_at<T>(operands[1], count));
}

template <class T>
Primitive in_libtorch(std::string_view op) {
  namespace cpu = at::cpu;
  static const auto* table = new std::map<std::string_view, Primitive>{
      {"stablehlo.exponential", libtorchs<T, cpu::exp_out>},
      {"stablehlo.exponential_minus_one", libtorchs<T, cpu::expm1_out>},
      {"stablehlo.log", libtorchs<T, cpu::log_out>},
      {"stablehlo.log_plus_one", libtorchs<T, cpu::log1p_out>},
      {"stablehlo.logistic", libtorchs<T, cpu::sigmoid_out>},
      {"stablehlo.tanh", libtorchs<T, cpu::tanh_out>},
      {"stablehlo.sine", libtorchs<T, cpu::sin_out>},
      {"stablehlo.cosine", libtorchs<T, cpu::cos_out>},
      {"stablehlo.tan", libtorchs<T, cpu::tan_out>},
      {"chlo.asin", libtorchs<T, cpu::asin_out>},
      {"chlo.acos", libtorchs<T, cpu::acos_out>},
      {"chlo.sinh", libtorchs<T, cpu::sinh_out>},
      {"chlo.cosh", libtorchs<T, cpu::cosh_out>},
      {"chlo.asinh", libtorchs<T, cpu::asinh_out>},
      {"chlo.acosh", libtorchs<T, cpu::acosh_out>},
      {"chlo.atanh", libtorchs<T, cpu::atanh_out>},
      {"chlo.erf", libtorchs<T, cpu::erf_out>},
      {"chlo.erfc", libtorchs<T, cpu::erfc_out>},
      {"chlo.lgamma", libtorchs<T, cpu::lgamma_out>},
      {"chlo.digamma", libtorchs<T, cpu::digamma_out>},
      {"chlo.erf_inv", libtorchs<T, cpu::erfinv_out>},
      {"chlo.bessel_i1e", libtorchs<T, cpu::special_i1e_out>},
      {"stablehlo.power", libtorchs_of_two<T, cpu::pow_out>},
      {"stablehlo.atan2", libtorchs_of_two<T, cpu::atan2_out>},
      {"stablehlo.remainder", libtorchs_of_two<T, cpu::fmod_out>},
      {"chlo.next_after", libtorchs_of_two<T, cpu::nextafter_out>},
  };
  const auto found = table->find(op);
  return found == table->end() ? nullptr : found->second;
}

}  // namespace

Approximation approximation(std::string_view op, hlo::DType dtype) {
  if (dtype == hlo::DType::kF64) {
    if (op == "stablehlo.rsqrt") return {map_one<double, double, kInverseRoot>};
    return {.primitive = in_libtorch<double>(op), .calls_libtorch = true};
  }
  if (dtype != hlo::DType::kF32) return {};
  if (op == "stablehlo.rsqrt") return {map_one<float, float, kInverseRoot>};
  if (op == "stablehlo.exponential") return {map_one<float, float, kExp>};
  if (op == "stablehlo.tanh") return {map_one<float, float, kTanh>};
  if (op == "stablehlo.logistic") return {map_one<float, float, kLogistic>};
  return {.primitive = in_libtorch<float>(op), .calls_libtorch = true};
}

}  // namespace instep::interpreter
