#pragma once

// Finds how Shardy would divide every array of a program, before the program is compiled. A kernel
// needs that to run on its device's part, and the next step to know its inputs.
//
// PJRT tells only the shardings of parameters and results. So the program is put as a question in
// which each array is tied to a parameter of its own. Nothing is returned, so once Shardy has run
// there is nothing left to compile.

#include <functional>
#include <string>

#include "instep/graph/program.h"
#include "instep/pjrt/optimized_program.h"

namespace instep::graph {

struct Propagation {
  // For each array.
  hlo::Shardings of_arrays;
  // For each call, those of the operands and results of each of its kernels that has a rule.
  std::vector<std::vector<hlo::Shardings>> of_kernels;
  // The partitioner gets gathers and scatters wrong unless a mesh's devices are in order. So those
  // shardings are of partitions, each of which runs on one of these. An array whose mesh is still
  // out of order is moved for each op. Empty if all arrays are whole.
  hlo::Shape devices;
};

// Compiles a module, and lets shardings reach its parameters.
using Oracle = std::function<std::vector<pjrt::OptimizedProgram::Tiles>(const std::string& module)>;

// `inputs` has null for one that may still be divided in any way.
Propagation propagate(const Program& program, const hlo::Shardings& inputs, int devices,
                      const Oracle& oracle);

}  // namespace instep::graph
