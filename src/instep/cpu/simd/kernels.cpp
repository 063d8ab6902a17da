#include "instep/cpu/tuned/kernels.h"

#include "instep/cpu/simd/attention.h"
#include "instep/cpu/simd/gelu.h"
#include "instep/cpu/simd/product.h"
#include "instep/cpu/simd/recurrence.h"
#include "instep/cpu/simd/sight.h"
#include "instep/cpu/simd/softmax.h"
#include "instep/cpu/simd/stencil.h"
#include "instep/cpu/simd/tile.h"
#include "instep/cpu/simd/winograd.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

const Kernels& kernels() {
  static constexpr Kernels kKernels{.tile_height = kTileHeight,
                                    .tile_width = kTileWidth,
                                    .multiply = multiply_product,
                                    .by_winograd = kByWinograd,
                                    .by_stencil = kByStencil,
                                    .survey = survey,
                                    .attend = attend,
                                    .attend_backward = attend_backward,
                                    .recur = recur,
                                    .recur_backward = recur_backward,
                                    .label_log_probability = label_log_probability,
                                    .softmax = softmax,
                                    .log_softmax = log_softmax,
                                    .gelu = gelu,
                                    .softmax_backward = softmax_backward,
                                    .log_softmax_backward = log_softmax_backward,
                                    .gelu_backward = gelu_backward};
  return kKernels;
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
