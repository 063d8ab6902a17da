#include "instep/cpu/simd/tile.h"

#include <algorithm>
#include <utility>

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

using MultiplyAdd = Floats (*)(Floats, Floats, Floats);

// Every loop over rows or vectors is unrolled, so that the sums stay in registers.
template <int64_t kHeight, int64_t kVectors, MultiplyAdd kMultiplyAdd>
class Tile {
 public:
  INSTEP_SIMD [[gnu::always_inline]] Tile(const Strip& strip, const float* panel) {
#pragma GCC unroll 24
    for (Floats& sum : sums_) sum = splat(0);
    const int64_t step = strip.step;
    for (const Run& run : strip.runs) {
      const float* const end = panel + run.length * kTileWidth;
#pragma GCC unroll 2
      for (int64_t at = run.offset; panel != end; panel += kTileWidth, at += step) {
#pragma GCC unroll 24
        for (int64_t i = 0; i < kCount; ++i) {
          sums_[i] = kMultiplyAdd(splat(strip.left[i / kVectors][at]),
                                  load(panel + i % kVectors * kLanes), sums_[i]);
        }
      }
    }
  }

  // Only the last vector of a row may be partly used.
  INSTEP_SIMD [[gnu::always_inline]] void write(const Strip& strip, int64_t first,
                                                int64_t last_lanes) {
    const auto lanes = [=](int64_t i) { return i % kVectors + 1 < kVectors ? kLanes : last_lanes; };
    const auto column = [=](int64_t i) { return first + i % kVectors * kLanes; };
    if (strip.addend == Strip::Addend::kOut) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < kCount; ++i)
        sums_[i] += load(strip.out[i / kVectors] + column(i), lanes(i));
    } else if (strip.addend == Strip::Addend::kBiasByColumn) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < kCount; ++i) sums_[i] += load(strip.bias + column(i), lanes(i));
    } else if (strip.addend == Strip::Addend::kBiasByRow) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < kCount; ++i) sums_[i] += strip.bias[i / kVectors];
    }
#pragma GCC unroll 6
    for (int64_t row = 0; row < kHeight; ++row) {
      float* const out = strip.out[row];
#pragma GCC unroll 4
      for (int64_t i = row * kVectors; i < (row + 1) * kVectors; ++i)
        store(out + column(i), sums_[i], lanes(i));
    }
  }

 private:
  static constexpr int64_t kCount = kHeight * kVectors;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array would drop the type's attributes.
  Floats sums_[kCount];
};

// Fetches what this tile will write, and its share of what the next strip will read.
template <int64_t kHeight, int64_t kVectors>
[[gnu::always_inline]] inline void prefetch(const Strip& strip, int64_t first) {
#pragma GCC unroll 4
  for (int64_t line = 0; line < kVectors * kLanes; line += kLineFloats) {
    if (first + line < strip.upcoming_length) {
#pragma GCC unroll 6
      for (const float* stretch : strip.upcoming) __builtin_prefetch(stretch + first + line, 0, 2);
    }
#pragma GCC unroll 6
    for (int64_t i = 0; i < kHeight; ++i) {
      __builtin_prefetch(strip.out[i] + first + line + kLineFloats - 1);
    }
  }
}

// The tiles that start in the columns [begin, end).
template <int64_t kHeight, int64_t kVectors, MultiplyAdd kMultiplyAdd>
INSTEP_SIMD void multiply_tiles(const Strip& strip, int64_t begin, int64_t end) {
  const float* panel = strip.right + begin / kTileWidth * strip.panel_stride;
  for (int64_t first = begin; first < end; first += kTileWidth, panel += strip.panel_stride) {
    if (strip.fetches) prefetch<kHeight, kVectors>(strip, first);
    Tile<kHeight, kVectors, kMultiplyAdd> tile(strip, panel);
    const int64_t width = std::min(kTileWidth, end - first);
    if (width == kVectors * kLanes) {
      tile.write(strip, first, kLanes);
    } else {
      tile.write(strip, first, width % kLanes);
    }
  }
}

template <MultiplyAdd kMultiplyAdd>
constexpr auto kBySize = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{
      multiply_tiles<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1, kMultiplyAdd>...};
}(std::make_index_sequence<kTileHeight * kTileVectors>());

}  // namespace

void multiply(const Strip& strip) {
#ifdef INSTEP_AVX512
  const auto& by_size = strip.has_pairs ? kBySize<fma_of_pairs> : kBySize<fma>;
#else
  const auto& by_size = kBySize<fma>;
#endif
  const auto* const by_vectors = &by_size[(strip.height - 1) * kTileVectors];
  const int64_t width = strip.width;
  const int64_t whole = width / kTileWidth * kTileWidth;
  if (whole > 0) by_vectors[kTileVectors - 1](strip, 0, whole);
  if (whole < width) by_vectors[divide_up(width - whole, kLanes) - 1](strip, whole, width);
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
