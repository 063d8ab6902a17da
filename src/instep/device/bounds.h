#pragma once

#include "instep/device/storage.h"

namespace instep::device {

// How a tensor shows its storage.
struct TensorView {
  static TensorView of(const at::Tensor& tensor);

  c10::ScalarType dtype;
  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset;
};

// Raises IndexError if the storage came from the host, and an index breaks the bounds. Others are
// for the device to check, and give false. Hold the recording lock.
bool check_on_host(const lower::Bounds& bounds, const TensorView& view, const Storage& storage,
                   std::string_view op, Line line);

}  // namespace instep::device
