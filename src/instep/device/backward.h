#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "instep/device/device.h"

namespace instep::device {

inline bool is_in_backward() { return torch::autograd::get_current_graph_task_id() >= 0; }

// Not in the callbacks at its end, where gradients are reduced.
inline bool is_in_backward_node() {
  return is_in_backward() && torch::autograd::get_current_node() != nullptr;
}

// For a forward pass that the device would not know by an op on a leaf parameter.
inline void end_previous_micro_batch(Device& device) {
  if (is_in_backward()) return;
  {
    auto recording = device.executor().record();
    if (device.backward_step != recording.step_count()) return;
    recording.launch();
  }
  device.executor().pace();
}

}  // namespace instep::device
