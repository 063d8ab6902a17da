#pragma once

#include "instep/collective/collective.h"

namespace instep::collective {

// Sends and receives that run together, so that their order among themselves cannot deadlock.
class Messages {
 public:
  explicit Messages(std::string name);

  const std::string& name() const { return collective_.name; }
  // It sends the values that the tensor has now.
  void send(const at::Tensor& tensor, int64_t ordinal, int64_t tag);
  void receive(const at::Tensor& tensor, int64_t ordinal, int64_t tag);
  // Null while it is empty.
  const std::optional<c10::Device>& device() const { return device_; }

  void run(const Group& group);

 private:
  at::Tensor admit(const at::Tensor& tensor);

  Collective collective_;
  std::optional<c10::Device> device_;
  Tensors sent_;
  Tensors destinations_;
  std::vector<int64_t> sources_;
};

// Writes a collective's result as c10d does: in place, unseen by autograd.
void overwrite(const at::Tensor& destination, const at::Tensor& result);

}  // namespace instep::collective
