#include "instep/cpu/simd/panels.h"

#include <algorithm>

#include "instep/base/octets.h"
#include "instep/cpu/simd/pairs.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

// Panels are filled in bands of columns, at most a cache line wide.
template <int64_t kWidth, class T>
struct Packer {
  static constexpr int64_t kBand = std::min(kWidth, kLineFloats);
  static constexpr auto kPanelRows = offsets_of<kOctet>(kWidth);

  float* band_at(int64_t column) const {
    return panels + column / kWidth * kWidth * matrix.height() + column % kWidth;
  }

  // Whether whole octets can be read from there.
  bool is_plain(int64_t column) const {
    constexpr int64_t kRead = round_up(kBand, kOctet);
    return column + kRead <= matrix.width() && is_contiguous(matrix.columns.subspan(column, kRead));
  }

  // The next band's elements are fetched meanwhile.
  INSTEP_SIMD void gather_band(int64_t first) const {
    const int64_t count = std::min(kBand, matrix.width() - first);
    std::array<int64_t, kBand> columns;
    for (int64_t i = 0; i < kBand; ++i) columns[i] = matrix.columns[first + std::min(i, count - 1)];
    const int64_t ahead =
        first + kBand < matrix.width() ? matrix.columns[first + kBand] - columns[0] : 0;
    float* const band = band_at(first);
    for (int64_t row = 0; row < matrix.height();) {
      const T* const from = data + matrix.rows[row];
      float* const to = band + row * kWidth;
      if constexpr (kBand == 2 * kOctet) {
        if (row + kOctet <= matrix.height() && is_contiguous(matrix.rows.subspan(row, kOctet))) {
          // Two blocks of rows share a cache line, so each fetches half of the columns.
          for (const int64_t column : Offsets(columns).subspan(row & kOctet, kOctet))
            __builtin_prefetch(from + ahead + column, 0, 2);
          transpose_octets(from, &columns[0], to, kPanelRows.data());
          transpose_octets(from, &columns[kOctet], to + kOctet, kPanelRows.data());
          row += kOctet;
          continue;
        }
      }
      for (int64_t i = 0; i < count; ++i) convert_one(from + columns[i], to + i);
      ++row;
    }
    for (int64_t row = 0; count < kBand && row < matrix.height(); ++row)
      std::fill(band + row * kWidth + count, band + row * kWidth + kBand, 0.F);
  }

  // A few rows at a time across all these bands, so that memory is read in order.
  INSTEP_SIMD void copy_bands(int64_t first, int64_t end) const {
    constexpr int64_t kRows = 8;
    const int64_t height = matrix.height();
    for (int64_t top = 0; top < height; top += kRows) {
      const int64_t count = std::min(kRows, height - top);
      const int64_t* rows = &matrix.rows[top];
      const int64_t* next_rows = top + 2 * kRows <= height ? rows + kRows : rows;
      for (int64_t column = first; column < end; column += kBand) {
        const T* from = data + matrix.columns[column];
        float* to = band_at(column) + top * kWidth;
        for (int64_t i = 0; i < count; ++i, to += kWidth) {
          __builtin_prefetch(from + next_rows[i]);
          const __m256 octet = load_octet(from + rows[i]);
          if constexpr (kBand == 2 * kOctet) {
            store_octet(to, octet);
            store_octet(to + kOctet, load_octet(from + rows[i] + kOctet));
          } else {
            static_assert(kBand == 6);
            _mm_storeu_ps(to, _mm256_castps256_ps128(octet));
            _mm_storel_pi(reinterpret_cast<__m64*>(to + 4), _mm256_extractf128_ps(octet, 1));
          }
        }
      }
    }
  }

  const T* data;
  Matrix matrix;
  float* panels;
};

}  // namespace

template <int64_t kWidth>
void pack(const Matrix& matrix, float* panels) {
  with_pointer(matrix.data, [&]<class T>(const T* data) {
    const Packer<kWidth, T> packer{data, matrix, panels};
    for (int64_t first = 0; first < matrix.width();) {
      int64_t end = first;
      while (packer.is_plain(end)) end += packer.kBand;
      end == first ? packer.gather_band(first) : packer.copy_bands(first, end);
      first = std::max(end, first + packer.kBand);
    }
  });
}

template void pack<kTileHeight>(const Matrix&, float*);
template void pack<kTileWidth>(const Matrix&, float*);

Packed::Packed(const Matrix& matrix, bool has_pairs)
    : has_pairs_(has_pairs),
      height_(divide_up(matrix.height(), has_pairs ? 2 : 1)),
      memory_(Panels::floats_for(height_, matrix.width())) {
  pack<kTileWidth>(has_pairs ? PairedRows(matrix).matrix() : matrix, memory_.data());
}

void multiply(Strided out, Strided left, Panels right, Sizes sizes, bool accumulates) {
#ifdef INSTEP_AVX512
  std::optional<PairedColumns> rounded;
  if (right.has_pairs) {
    left = rounded.emplace(left, sizes.height, sizes.depth).pairs();
    sizes.depth = divide_up(sizes.depth, 2);
  }
#endif
  // So much of the right operand stays in the second cache.
  constexpr int64_t kFloatsAtOnce = 1 << 15;
  const int64_t width = round_up(divide_up(kFloatsAtOnce, sizes.depth), kTileWidth);
  const Run run{.length = sizes.depth};
  Strip strip;  // Clearing all of it would take as long as a small tile.
  strip.runs = {&run, 1};
  strip.step = left.step;
  strip.panel_stride = right.height * kTileWidth;
  strip.has_pairs = right.has_pairs;
  strip.addend = accumulates ? Strip::Addend::kOut : Strip::Addend::kNothing;
  for (int64_t first = 0; first < sizes.width; first += width) {
    strip.width = std::min(width, sizes.width - first);
    strip.right = right.at(0, first);
    for (int64_t top = 0; top < sizes.height; top += strip.height) {
      strip.height = strip_height(sizes.height - top);
      for (int64_t i = 0; i < strip.height; ++i) {
        strip.left[i] = left.from(top + i).data;
        strip.out[i] = out.from(top + i, first).data;
      }
      multiply(strip);
    }
  }
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
