#pragma once

// The inner loops of a product, after Goto and van de Geijn's "Anatomy of high-performance matrix
// multiplication": a tile of the result stays in registers while the operands stream past.

#include <array>

#include "instep/cpu/simd/simd.h"
#include "instep/cpu/tuned/matrix.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

// Three quarters of the registers.
constexpr int64_t kTileHeight = 6;
constexpr int64_t kTileVectors = kRegisters / 8;
constexpr int64_t kTileWidth = kTileVectors * kLanes;

// One row of tiles: out = left @ right + addend.
struct Strip {
  enum class Addend : uint8_t { kNothing, kOut, kBiasByColumn, kBiasByRow };

  int64_t height;
  int64_t width;

  // The left operand is read in place. `step` is the distance between the columns of a run.
  std::array<const float*, kTileHeight> left;
  std::span<const Run> runs;
  int64_t step;

  // The right operand is packed, with this distance between its panels.
  const float* right;
  int64_t panel_stride;

  // Whether each float of those is two bfloat16s. See pairs.h.
  bool has_pairs = false;

  // Each row is contiguous.
  std::array<float*, kTileHeight> out;
  Addend addend;
  const float* bias;

  // Stretches of memory to fetch meanwhile, a tile's width of each for each tile. Those that
  // fetch nothing find `out` in the cache too.
  std::array<const float*, kTileHeight> upcoming;
  int64_t upcoming_length = 0;
  bool fetches = false;
};

void multiply(const Strip& strip);

// The height of the next strip. A very low one would leave the processor waiting for its sums.
constexpr int64_t strip_height(int64_t rows_left) {
  return rows_left > 2 * kTileHeight ? kTileHeight
                                     : divide_up(rows_left, divide_up(rows_left, kTileHeight));
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
