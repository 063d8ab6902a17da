#pragma once

// The kernels of cpu/simd, which is compiled once for each instruction set. They compute in
// float32, and know nothing of PyTorch. Those that get no ParallelFor run on one thread.

#include "instep/cpu/tuned/attention.h"
#include "instep/cpu/tuned/convolution.h"
#include "instep/cpu/tuned/product.h"
#include "instep/cpu/tuned/recurrence.h"

namespace instep::cpu::tuned {

struct Kernels {
  // A product's result is computed in tiles of this size.
  int64_t tile_height;
  int64_t tile_width;
  void (*multiply)(const Product& product);

  // For filters of 3x3 with one group, no stride or dilation, and padding of at most 2.
  const Convolution::Method& by_winograd;
  const Convolution::Method& by_stencil;

  // Writes a query's sight in each chunk. Unless `is_whole`, causality hides keys too.
  void (*survey)(MaskRow mask, int64_t keys, bool is_whole, Sight* sights);
  // A query that sees no key gets zeros.
  void (*attend)(const Attention& attention);
  void (*attend_backward)(const Attention& attention);

  // `inputs` are the input's share of the gates. The gradients of the state's share differ from
  // theirs only in a GRU. For other cells, pass one array as both.
  void (*recur)(const Recurrence& layer, const float* inputs, const float* bias, float* outputs);
  void (*recur_backward)(const Recurrence& layer, const float* output_grads, float* input_grads,
                         float* gate_grads);

  // log_softmax(x)[label], or zero for a negative label. Unless `x_grad` is null, it gets the
  // gradient, and may be `x`.
  float (*label_log_probability)(const float* x, int64_t width, int64_t label, float grad,
                                 float* x_grad);

  // Each of these works on one contiguous row.
  using Forward = void (*)(const float* x, float* y, int64_t width);
  using Backward = void (*)(const float* grad, const float* saved, float* x_grad, int64_t width);
  Forward softmax;
  Forward log_softmax;
  Forward gelu;
  // These two take the saved result, and the last the saved argument.
  Backward softmax_backward;
  Backward log_softmax_backward;
  Backward gelu_backward;
};

namespace avx2 {
const Kernels& kernels();
}
namespace avx512 {
const Kernels& kernels();
}

// Those of tuned_instruction_set(), which must name one.
const Kernels& kernels();

}  // namespace instep::cpu::tuned
