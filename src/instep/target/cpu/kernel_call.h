#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "instep/graph/flow.h"
#include "instep/hlo/kernel_view.h"

namespace instep::target {

// A call in a program that only passes its arrays to one of the CPU's kernels, and at most converts
// the result.
struct KernelCall {
  struct Operand {
    // -1 if it is absent.
    int array = -1;
    hlo::KernelView view;
  };

  static std::optional<KernelCall> of(const graph::Program& program, const graph::Flow& flow,
                                      int call, std::string_view kernel);

  std::vector<Operand> operands;
};

// Whether a fragment only gives its one array another dtype or shape.
bool is_conversion(const graph::Fragment& fragment);

}  // namespace instep::target
