#include <algorithm>

#include <ATen/Dispatch.h>

#include "instep/cpu/kernel.h"

namespace instep::cpu {
namespace {

template <class T>
void add_rows(const T* rows, std::span<const int64_t> places, T* table, int64_t width,
              int64_t begin, int64_t end) {
  std::fill(table + begin * width, table + end * width, T(0));
  for (const int64_t place : places) {
    if (place >= begin && place < end) {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) table[place * width + i] += rows[i];
    }
    rows += width;
  }
}

// Adds each row to its place in a table of zeros. Each thread owns a part of the table, so the sums
// are taken in one order.
void sum_rows(const Kernel& kernel) {
  const at::Tensor rows = as_rows(kernel.inputs[0]);
  const at::Tensor places = kernel.inputs[1].contiguous();
  const at::Tensor& table = kernel.outputs[0];
  kernel.call.parallel_for(table.size(0), row_grain(table), [&](int64_t begin, int64_t end) {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, table.scalar_type(), "sum_rows", [&] {
      add_rows(rows.const_data_ptr<scalar_t>(),
               std::span(places.const_data_ptr<int64_t>(), places.numel()),
               table.data_ptr<scalar_t>(), table.size(1), begin, end);
    });
  });
}

INSTEP_CPU_HANDLER("sum_rows", sum_rows);

}  // namespace
}  // namespace instep::cpu
