// One pass in place. XLA makes a pass for each of the three results, and copies their old values.

#include <cmath>

#include "instep/base/vectorized.h"
#include "instep/cpu/handler.h"

namespace instep::cpu {
namespace {

// As the lowering lists them.
struct Settings {
  double rate;
  double beta1;
  double beta2;
  double decay;
  double epsilon;
  double step;
};

struct Coefficients {
  float sign;
  // The weight decay: added to the gradient, or taken from the weight.
  float penalty;
  float shrinkage;
  float share1;
  float beta2;
  float share2;
  float spread_correction;
  float epsilon;
  float step_size;
};

INSTEP_VECTORIZED void update(float* weights, float* means, float* squares, const float* grads,
                              int64_t count, Coefficients c) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float grad = c.sign * grads[i] + c.penalty * weights[i];
    const float mean = means[i] + c.share1 * (grad - means[i]);
    const float square = c.beta2 * squares[i] + c.share2 * grad * grad;
    const float spread = std::sqrt(square) * c.spread_correction + c.epsilon;
    // Adding zero rounds the product, as eager's is. Otherwise a slight decay drifts from eager's.
    const float shrunk = weights[i] * c.shrinkage + 0.F;
    weights[i] = shrunk - c.step_size * mean / spread;
    means[i] = mean;
    squares[i] = square;
  }
}

// The operands are the weights and both moments, which are also the results, then the gradients and
// the settings.
void adam(const Invocation& call) {
  const auto& s = *static_cast<const Settings*>(call.operand(4).data);
  const bool is_decoupled = call.attribute<int64_t>("is_decoupled") != 0;
  const auto narrow = [](double x) { return static_cast<float>(x); };
  const Coefficients coefficients{
      .sign = call.attribute<int64_t>("maximize") != 0 ? -1.F : 1.F,
      .penalty = narrow(is_decoupled ? 0 : s.decay),
      .shrinkage = narrow(is_decoupled ? 1 - s.rate * s.decay : 1),
      .share1 = narrow(1 - s.beta1),
      .beta2 = narrow(s.beta2),
      .share2 = narrow(1 - s.beta2),
      .spread_correction = narrow(1 / std::sqrt(1 - std::pow(s.beta2, s.step))),
      .epsilon = narrow(s.epsilon),
      .step_size = narrow(s.rate / (1 - std::pow(s.beta1, s.step)))};
  const auto count = call.result(0).count();
  // Threads take whole blocks, so that the loop's scalar tail falls on the same elements.
  constexpr int64_t kBlock = kElementsForAThread;
  call.parallel_for((count + kBlock - 1) / kBlock, 1, [&](int64_t begin, int64_t end) {
    const auto part = [&](const Buffer& buffer) {
      return static_cast<float*>(buffer.data) + begin * kBlock;
    };
    update(part(call.result(0)), part(call.result(1)), part(call.result(2)), part(call.operand(3)),
           std::min(end * kBlock, count) - begin * kBlock, coefficients);
  });
}

INSTEP_CPU_HANDLER("adam", adam);

}  // namespace
}  // namespace instep::cpu
