#include <algorithm>
#include <array>
#include <cstring>

#include "instep/base/vectorized.h"
#include "instep/cpu/handler.h"

namespace instep::cpu {
namespace {

constexpr int64_t kLanes = 64;
// Word w of counter i is at [w][i], so that each line below is a vector instruction.
using Block = std::array<std::array<uint32_t, kLanes>, 4>;

// Philox 4x32 with ten rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
INSTEP_VECTORIZED void philox(uint64_t key, uint64_t counter, Block& block) {
#pragma omp simd
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    auto a = static_cast<uint32_t>(counter + lane);
    auto b = static_cast<uint32_t>((counter + lane) >> 32U);
    uint32_t c = 0;
    uint32_t d = 0;
#pragma GCC unroll 10
    for (uint32_t round = 0; round < 10; ++round) {
      const uint64_t first = uint64_t{0xD2511F53} * a;
      const uint64_t second = uint64_t{0xCD9E8D57} * c;
      a = static_cast<uint32_t>(second >> 32U) ^ b ^
          (static_cast<uint32_t>(key) + round * 0x9E3779B9U);
      c = static_cast<uint32_t>(first >> 32U) ^ d ^
          (static_cast<uint32_t>(key >> 32U) + round * 0xBB67AE85U);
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
      philox(state[0], state[1] + i * kLanes, block);
      const size_t offset = i * sizeof(Block);
      std::memcpy(bytes + offset, &block, std::min(sizeof(Block), size - offset));
    }
  });
}

INSTEP_CPU_HANDLER("random_bits", random_bits);

}  // namespace
}  // namespace instep::cpu
