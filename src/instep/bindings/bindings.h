#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "instep/target/target.h"

namespace instep::bindings {

// For a function that may wait, or record: it releases the interpreter's lock, and turns PyTorch's
// errors and warnings into Python's.
template <class Function>
auto unlocked(Function&& function) {
  return torch::wrap_pybind_function_no_gil(std::forward<Function>(function));
}

// Makes the core report Python's lines and obey Python's signals. Code under the `libraries`
// folders is not the user's.
void install_python_host(std::vector<std::string> libraries, pybind11::function activity);

// The replicas that are there in this process's rehearsal. Empty outside one.
std::vector<int>& rehearsal_cast();

// The sizes and descriptions of advice::large_whole_arrays. Empty on one device.
std::vector<std::pair<int64_t, std::string>> describe_whole_arrays(const graph::Program& program,
                                                                   const target::Target& target);

void bind_device(pybind11::module_& module);
void bind_platforms(pybind11::module_& module);
void bind_blocks(pybind11::module_& module);
void bind_signals(pybind11::module_& module);
void bind_collectives(pybind11::module_& module);
void bind_tensor_parallelism(pybind11::module_& module);
void bind_context_parallelism(pybind11::module_& module);
void bind_sharded_state(pybind11::module_& module);
void bind_spmd(pybind11::module_& module);
void bind_topology(pybind11::module_& module);
void bind_rehearsal(pybind11::module_& module);

}  // namespace instep::bindings
