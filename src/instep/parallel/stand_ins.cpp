#include "instep/parallel/stand_ins.h"

#include <algorithm>

#include "instep/device/descent.h"
#include "instep/parallel/activations/split.h"

namespace instep::parallel {

void mark_stand_in(const at::Tensor& x, int32_t number) {
  device::set_lineage(x, {.stand_in = number});
}

int32_t stand_in_behind(const std::vector<at::Tensor>& tensors) {
  int32_t found = -1;
  for (const at::Tensor& x : tensors) {
    if (x.is_xla()) found = std::max(found, device::lineage_of(held_part(x)).stand_in);
  }
  return found;
}

}  // namespace instep::parallel
