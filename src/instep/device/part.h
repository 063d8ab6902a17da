#pragma once

#include <atomic>

#include <ATen/core/dispatch/Dispatcher.h>

namespace instep::device {

// This replica's part of a storage's content, which the storage holds in place of it. Its tensors
// have the whole's shapes. `storage_of` joins the parts, so code that knows nothing of them is
// right.
class Part {
 public:
  // Until there is one, no op looks for them.
  static inline std::atomic<bool> is_in_use = false;

  Part() { is_in_use = true; }
  Part(const Part&) = delete;
  Part& operator=(const Part&) = delete;
  virtual ~Part() = default;

  // The whole content, as a tensor that covers its storage. It is a collective.
  virtual at::Tensor joined() const = 0;
  // Runs an op that has this among its operands without joining it, if it can.
  virtual bool run(const c10::OperatorHandle& op, torch::jit::Stack& stack) const = 0;
  // Divides an unwritten tensor in the way that `view`, of this storage, is divided.
  virtual void divide_like(const at::Tensor& view, const at::Tensor& unwritten) const = 0;
};

}  // namespace instep::device
