#include "instep/hlo/random.h"

#include <array>

#include "instep/base/philox.h"
#include "instep/hlo/elementwise.h"
#include "instep/hlo/movement.h"

namespace instep::hlo {

Value random_bits(Value state, const Type& type) {
  require(state.type() == Type{DType::kU64, {2}}, "a random state of ", state.type());
  return state.builder().emit("stablehlo.rng_bit_generator", {state}, {state.type(), type},
                              verbatim("rng_algorithm = #stablehlo<rng_algorithm PHILOX>"))[1];
}

Value random_elements(Value state, const Type& type) {
  const Type wide{DType::kU64, type.shape};
  Value index = broadcast_to(scalar_like(state, 0), type.shape);
  for (int64_t dim = 0; dim < type.rank(); ++dim)
    index = index * type.shape[dim] + iota(state.builder(), wide, dim);
  const auto low = [](Value x) { return convert(x, DType::kU32); };
  const auto high = [&](Value x) { return low(x >> 32); };
  const int64_t in_a_draw = 16 / byte_size(type.dtype);
  const Value key = reshape(slice_dim(state, 0, 0, 1), {});
  const Value counter = reshape(slice_dim(state, 0, 1, 2), {}) + index / in_a_draw;
  // XLA fills the counter's upper half with the key.
  std::array words{low(counter), high(counter), low(key), high(key)};
  for (uint32_t round = 0; round < philox::kRounds; ++round) {
    const Value first = convert(words[0], DType::kU64) * philox::kMultipliers[0];
    const Value second = convert(words[2], DType::kU64) * philox::kMultipliers[1];
    words = {high(second) ^ words[1] ^ (low(key) + round * philox::kKeySteps[0]), low(second),
             high(first) ^ words[3] ^ (high(key) + round * philox::kKeySteps[1]), low(first)};
  }
  const Value place = low(index % in_a_draw);
  if (type.dtype == DType::kU32) {
    return select(place < 2, select(equal(place, 0), words[0], words[1]),
                  select(equal(place, 2), words[2], words[3]));
  }
  const auto half = [&](int i) {
    return convert(select(equal(place, 0), words[i], words[2 + i]), DType::kU64);
  };
  return half(0) | (half(1) << 32);
}

}  // namespace instep::hlo
