#include "instep/cpu/simd/pairs.h"

#include <bit>

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

// Whether each pair is an aligned float's worth of memory.
INSTEP_SIMD bool lies_in_pairs(const Matrix& matrix) {
  int64_t odd = matrix.height() | reinterpret_cast<intptr_t>(matrix.data.as<uint16_t>()) / 2;
  for (const int64_t column : matrix.columns) odd |= column;
  int64_t gaps = 0;
  for (int64_t i = 0; i + 1 < matrix.height(); i += 2) {
    odd |= matrix.rows[i];
    gaps |= matrix.rows[i + 1] - matrix.rows[i] - 1;
  }
  return odd % 2 == 0 && gaps == 0;
}

INSTEP_SIMD Table halves_of(Offsets offsets, int64_t step) {
  Table halves(offsets.size() / step);
#pragma omp simd
  for (size_t i = 0; i < halves.size(); ++i) halves[i] = offsets[i * step] >> 1;
  return halves;
}

// The rows of `matrix` are contiguous.
INSTEP_SIMD void interleave(const Matrix& matrix, const ScratchMatrix& pairs) {
  const int64_t height = matrix.height();
  const int64_t width = matrix.width();
  const auto row = [&](int64_t i) {
    return matrix.row(std::min(i, height - 1)).as<uint16_t>() + matrix.columns[0];
  };
  for (int64_t i = 0; i < height; i += 2) {
    // The processor's own prefetching does not follow short rows that lie far apart.
    constexpr int64_t kAhead = 8;
    for (int64_t j = 0; j < std::min(width, 16 * kLineFloats); j += 2 * kLineFloats) {
      __builtin_prefetch(row(i + kAhead) + j);
      __builtin_prefetch(row(i + kAhead + 1) + j);
    }
    const uint16_t* const first = row(i);
    const uint16_t* const second = row(i + 1);
    const uint32_t shift = i + 1 < height ? 1U << 16U : 0;
    float* const to = pairs.row(i / 2);
#pragma omp simd
    for (int64_t j = 0; j < width; ++j) to[j] = std::bit_cast<float>(first[j] | second[j] * shift);
  }
}

#ifdef INSTEP_AVX512

// `to` gets whole vectors.
INSTEP_SIMD void pair_neighbours(const float* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    store(to + i / 2, rounded_end_to_end(load(from + i, count - i),
                                         load(from + i + kLanes, count - i - kLanes)));
  }
}

// A null `second` is zeros.
INSTEP_SIMD void pair_up(const float* first, const float* second, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i, rounded_in_pairs(load(first + i, count - i),
                                   second ? load(second + i, count - i) : splat(0)));
  }
}

#endif

}  // namespace

PairedRows::PairedRows(const Matrix& matrix) {
  if (lies_in_pairs(matrix)) {
    rows_ = halves_of(matrix.rows, 2);
    columns_ = halves_of(matrix.columns, 1);
    matrix_ = {matrix.data.as<float>(), rows_, columns_};
    return;
  }
  matrix_ = made_.emplace(divide_up(matrix.height(), 2), matrix.width()).whole();
  if (is_contiguous(matrix.columns)) {
    interleave(matrix, *made_);
    return;
  }
  const int64_t stride = spread(divide_up(matrix.width(), 2));
  const Scratch memory(matrix.height() * stride);
  const Table rows = offsets_of({matrix.height(), 2 * stride});
  const Matrix dense{{memory.data(), Format::kBFloat16}, rows, matrix_.columns};
  copy(matrix, dense);
  interleave(dense, *made_);
}

#ifdef INSTEP_AVX512

PairedColumns::PairedColumns(Strided from, int64_t height, int64_t width)
    : memory_(from.step == 1 ? height * spread(divide_up(width, 2))
                             : divide_up(width, 2) * spread(height)),
      pairs_(from.step == 1 ? Strided{memory_.data(), spread(divide_up(width, 2))}
                            : Strided{memory_.data(), 1, spread(height)}) {
  if (from.step == 1) {
    for (int64_t i = 0; i < height; ++i)
      pair_neighbours(from.from(i).data, width, pairs_.from(i).data);
    return;
  }
  for (int64_t j = 0; j < width; j += 2) {
    pair_up(from.from(0, j).data, j + 1 < width ? from.from(0, j + 1).data : nullptr, height,
            pairs_.from(0, j / 2).data);
  }
}

#endif

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
