#include "instep/cpu/avx2/tile.h"

#include <algorithm>
#include <cstring>

#include "instep/cpu/avx2/simd.h"

namespace instep::cpu::avx2 {
namespace {

constexpr auto kPanelRows = [] {
  std::array<int64_t, kLanes> rows{};
  for (int64_t i = 0; i < kLanes; ++i) rows[i] = i * kTileWidth;
  return rows;
}();

// `ahead` leads to the next panel's elements, which are fetched meanwhile.
template <int64_t kWidth>
INSTEP_AVX2 void gather_panel(const Source& matrix, int64_t ahead, float* panel) {
  const bool may_transpose = kWidth == kTileWidth && matrix.width() == kWidth;
  for (int64_t row = 0; row < matrix.height();) {
    const float* data = matrix.data + matrix.rows[row];
    if (may_transpose && row + kLanes <= matrix.height() &&
        is_contiguous(matrix.rows.subspan(row, kLanes))) {
      // Two blocks of rows share a cache line, so each fetches half of the columns.
      for (const int64_t column : matrix.columns.subspan(row & kLanes, kLanes))
        __builtin_prefetch(data + ahead + column, 0, 2);
      transpose_block(data, &matrix.columns[0], panel + row * kWidth, kPanelRows.data());
      transpose_block(data, &matrix.columns[kLanes], panel + row * kWidth + kLanes,
                      kPanelRows.data());
      row += kLanes;
    } else {
      for (int64_t i = 0; i < kWidth; ++i) {
        panel[row * kWidth + i] = i < matrix.width() ? data[matrix.columns[i]] : 0;
      }
      ++row;
    }
  }
}

template <int64_t kWidth>
INSTEP_AVX2 void pack_panels(const Source& matrix, float* panels) {
  const int64_t height = matrix.height();
  const auto is_plain = [&](int64_t column) {
    return column + kWidth <= matrix.width() &&
           is_contiguous(matrix.columns.subspan(column, kWidth));
  };
  for (int64_t first = 0; first < matrix.width();) {
    int64_t end = first;
    while (is_plain(end)) end += kWidth;
    if (end == first) {
      const int64_t next = first + kWidth < matrix.width() ? first + kWidth : first;
      gather_panel<kWidth>(matrix.with_columns(first, std::min(kWidth, matrix.width() - first)),
                           matrix.columns[next] - matrix.columns[first], panels + first * height);
      first += kWidth;
      continue;
    }
    // A few rows at a time across all these panels, so that memory is read in order.
    constexpr int64_t kRows = 8;
    for (int64_t top = 0; top < height; top += kRows) {
      const int64_t count = std::min(kRows, height - top);
      const int64_t* rows = &matrix.rows[top];
      const int64_t* next_rows = top + 2 * kRows <= height ? rows + kRows : rows;
      for (int64_t column = first; column < end; column += kWidth) {
        const float* from = matrix.data + matrix.columns[column];
        float* to = panels + column * height + top * kWidth;
        for (int64_t i = 0; i < count; ++i, to += kWidth) {
          __builtin_prefetch(from + next_rows[i]);
          if constexpr (kWidth == kTileWidth) {
            store(to, load(from + rows[i]));
            store(to + kLanes, load(from + rows[i] + kLanes));
          } else {
            std::memcpy(to, from + rows[i], kWidth * sizeof(float));
          }
        }
      }
    }
    first = end;
  }
}

struct Sums {
  Floats low;
  Floats high;
};

template <int64_t kHeight>
INSTEP_AVX2 [[gnu::always_inline]] inline std::array<Sums, kHeight> tile(const Strip& strip,
                                                                         const float* panel) {
  std::array<Sums, kHeight> sums;
#pragma GCC unroll 6
  for (int64_t i = 0; i < kHeight; ++i) sums[i] = {splat(0), splat(0)};
  const int64_t step = strip.step;
  for (const Run& run : strip.runs) {
    const float* const end = panel + run.length * kTileWidth;
    for (int64_t at = run.offset; panel != end; panel += kTileWidth, at += step) {
      const Floats low = load(panel);
      const Floats high = load(panel + kLanes);
#pragma GCC unroll 6
      for (int64_t i = 0; i < kHeight; ++i) {
        const Floats factor = splat(strip.left[i][at]);
        sums[i].low = fma(factor, low, sums[i].low);
        sums[i].high = fma(factor, high, sums[i].high);
      }
    }
  }
  return sums;
}

// For the tiles at the edge, and for results whose rows are not contiguous.
void scatter_tile(const Strip& strip, int64_t first, const float* sums) {
  const int64_t width = std::min(kTileWidth, strip.out.width() - first);
  for (int64_t j = 0; j < width; ++j) {
    float* column = strip.out.data + strip.out.columns[first + j];
    const float bias = strip.bias ? strip.bias[first + j] : 0;
    for (int64_t i = 0; i < strip.out.height(); ++i) {
      float& out = column[strip.out.rows[i]];
      out = sums[i * kTileWidth + j] + (strip.accumulates ? out : bias);
    }
  }
}

template <int64_t kHeight>
INSTEP_AVX2 void multiply_rows(const Strip& strip) {
  const int64_t width = strip.out.width();
  const float* panel = strip.right;
  for (int64_t first = 0; first < width; first += kTileWidth, panel += strip.panel_stride) {
    if (first < strip.upcoming_length) {
#pragma GCC unroll 6
      for (const float* stretch : strip.upcoming) __builtin_prefetch(stretch + first, 0, 2);
    }
    float* const corner = strip.out.data + strip.out.columns[first];
#pragma GCC unroll 6
    for (int64_t i = 0; i < kHeight; ++i) {
      __builtin_prefetch(corner + strip.out.rows[i] + kTileWidth - 1);
    }
    const auto sums = tile<kHeight>(strip, panel);
    if (first + kTileWidth > width ||
        !(strip.is_dense || is_contiguous(strip.out.columns.subspan(first, kTileWidth)))) {
      std::array<float, kHeight * kTileWidth> spilled;
#pragma GCC unroll 6
      for (int64_t i = 0; i < kHeight; ++i) {
        store(&spilled[i * kTileWidth], sums[i].low);
        store(&spilled[i * kTileWidth + kLanes], sums[i].high);
      }
      scatter_tile(strip, first, spilled.data());
      continue;
    }
    static constexpr std::array<float, kTileWidth> kZeros{};
    const float* const bias = strip.bias ? strip.bias + first : kZeros.data();
    const bool accumulates = strip.accumulates;
    const int64_t* const rows = strip.out.rows.data();
#pragma GCC unroll 6
    for (int64_t i = 0; i < kHeight; ++i) {
      float* out = corner + rows[i];
      const float* addend = accumulates ? out : bias;
      store(out, sums[i].low + load(addend));
      store(out + kLanes, sums[i].high + load(addend + kLanes));
    }
  }
}

}  // namespace

template <int64_t kWidth>
void pack(const Source& matrix, float* panels) {
  pack_panels<kWidth>(matrix, panels);
}

template void pack<kTileHeight>(const Source&, float*);
template void pack<kTileWidth>(const Source&, float*);

void multiply(const Strip& strip) {
  static constexpr std::array kByHeight{multiply_rows<1>, multiply_rows<2>, multiply_rows<3>,
                                        multiply_rows<4>, multiply_rows<5>, multiply_rows<6>};
  kByHeight[strip.out.height() - 1](strip);
}

}  // namespace instep::cpu::avx2
