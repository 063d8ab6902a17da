#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "instep/base/philox.h"
#include "instep/base/vectorized.h"
#include "instep/cpu/handler.h"

namespace instep::cpu {
namespace {

constexpr int64_t kLanes = 64;
// Word w of counter i is at [w][i], so that each line below is a vector instruction.
using Block = std::array<std::array<uint32_t, kLanes>, 4>;

INSTEP_VECTORIZED void draw_block(uint64_t key, uint64_t counter, Block& block) {
#pragma omp simd
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    auto a = static_cast<uint32_t>(counter + lane);
    auto b = static_cast<uint32_t>((counter + lane) >> 32U);
    uint32_t c = 0;
    uint32_t d = 0;
#pragma GCC unroll 10
    for (uint32_t round = 0; round < philox::kRounds; ++round) {
      const uint64_t first = uint64_t{philox::kMultipliers[0]} * a;
      const uint64_t second = uint64_t{philox::kMultipliers[1]} * c;
      a = static_cast<uint32_t>(second >> 32U) ^ b ^
          (static_cast<uint32_t>(key) + round * philox::kKeySteps[0]);
      c = static_cast<uint32_t>(first >> 32U) ^ d ^
          (static_cast<uint32_t>(key >> 32U) + round * philox::kKeySteps[1]);
      b = static_cast<uint32_t>(second);
      d = static_cast<uint32_t>(first);
    }
    block[0][lane] = a;
    block[1][lane] = b;
    block[2][lane] = c;
    block[3][lane] = d;
  }
}

void random_bits(const Invocation& call) {
  const auto* state = static_cast<const uint64_t*>(call.operand(0).data);
  auto* bytes = static_cast<std::byte*>(call.result(0).data);
  const size_t size = call.result(0).bytes();
  const auto blocks = static_cast<int64_t>((size + sizeof(Block) - 1) / sizeof(Block));
  call.parallel_for(blocks, /*grain=*/128, [&](int64_t begin, int64_t end) {
    Block block;
    for (int64_t i = begin; i < end; ++i) {
      draw_block(state[0], state[1] + i * kLanes, block);
      const size_t offset = i * sizeof(Block);
      std::memcpy(bytes + offset, &block, std::min(sizeof(Block), size - offset));
    }
  });
}

// A block of what `random_bits` would give for the shape "whole". After the state, each operand
// starts with the block's first index along one dimension.
void random_part(const Invocation& call) {
  const auto* state = static_cast<const uint64_t*>(call.operand(0).data);
  const Buffer& part = call.result(0);
  const auto whole = call.array("whole");
  // Runs of neighbours span the dimensions from this one on.
  size_t inner = whole.size() - 1;
  while (inner > 0 && part.shape[inner] == whole[inner]) --inner;
  const int64_t runs = hlo::element_count(part.shape.first(inner));
  const size_t length = part.bytes() / runs;
  call.parallel_for(
      runs, kElementsForAThread * runs / part.count() + 1, [&](int64_t begin, int64_t end) {
        Block block;
        size_t drawn = std::numeric_limits<size_t>::max();
        for (int64_t run = begin; run < end; ++run) {
          size_t from = 0;
          size_t stride = byte_size(part.dtype);
          for (int64_t dim = std::ssize(whole), rest = run; dim-- > 0; stride *= whole[dim]) {
            from += stride * *static_cast<const int64_t*>(call.operand(1 + dim).data);
            if (std::cmp_greater_equal(dim, inner)) continue;
            from += stride * (rest % part.shape[dim]);
            rest /= part.shape[dim];
          }
          for (size_t done = 0, size = 0; done < length; done += size, from += size) {
            if (drawn != from / sizeof(Block)) {
              drawn = from / sizeof(Block);
              draw_block(state[0], state[1] + drawn * kLanes, block);
            }
            size = std::min(length - done, sizeof(Block) - from % sizeof(Block));
            std::memcpy(static_cast<std::byte*>(part.data) + run * length + done,
                        reinterpret_cast<const std::byte*>(&block) + from % sizeof(Block), size);
          }
        }
      });
}

INSTEP_CPU_HANDLER("random_bits", random_bits);
INSTEP_CPU_HANDLER("random_part", random_part);

}  // namespace
}  // namespace instep::cpu
