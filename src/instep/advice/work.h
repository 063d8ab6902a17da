#pragma once

#include "instep/graph/program.h"

namespace instep::advice {

// What a run of a program asks of a chip, counted from its ops. Compilers' own counts leave out
// their libraries' products, and the GPU's plugin gives none without a GPU.
struct Work {
  explicit Work(const graph::Program& program);

  // The FLOPs of products: of 16-bit floats, of float32 at each hlo::Precision, and of float64.
  double narrow_flops = 0;
  std::array<double, 3> float_flops{};
  double double_flops = 0;
  // To and from the chip's memory, if all pointwise ops are fused with their neighbours.
  double traffic_bytes = 0;
};

}  // namespace instep::advice
