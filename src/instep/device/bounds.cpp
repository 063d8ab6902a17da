#include "instep/device/bounds.h"

#include <ATen/Dispatch.h>

namespace instep::device {
namespace {

template <class T>
std::optional<int64_t> find_stray(const lower::Bounds& bounds, const T* data,
                                  c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const int64_t count = sizes.empty() ? 1 : sizes[0];
  const int64_t stride = sizes.empty() ? 0 : strides[0];
  // An expanded dimension shows the same indices again.
  for (int64_t i = 0; i < (stride == 0 ? std::min<int64_t>(count, 1) : count); ++i) {
    const T* item = data + i * stride;
    if (sizes.size() > 1) {
      if (const auto stray = find_stray(bounds, item, sizes.slice(1), strides.slice(1))) {
        return stray;
      }
    } else if (!bounds.admits(*item)) {
      return *item;
    }
  }
  return std::nullopt;
}

}  // namespace

TensorView TensorView::of(const at::Tensor& tensor) {
  return {.dtype = tensor.scalar_type(),
          .sizes = c10::DimVector(tensor.sizes()),
          .strides = c10::DimVector(tensor.strides()),
          .offset = tensor.storage_offset()};
}

bool check_on_host(const lower::Bounds& bounds, const TensorView& view, const Storage& storage,
                   std::string_view op, Line line) {
  const c10::Storage& memory = storage.uploaded();
  // A storage that has grown has more bytes than were uploaded.
  if (!memory || static_cast<int64_t>(memory.nbytes()) < storage.bytes()) return false;
  const auto stray = AT_DISPATCH_INTEGRAL_TYPES(view.dtype, "check_on_host", [&] {
    const auto* first = static_cast<const scalar_t*>(memory.data()) + view.offset;
    return find_stray(bounds, first, view.sizes, view.strides);
  });
  if (!stray) return true;
  TORCH_CHECK_INDEX(false, op, " at ", *(line ? line : unknown_line()), ": index ", *stray, " ",
                    bounds.complaint);
}

}  // namespace instep::device
