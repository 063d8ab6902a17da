#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "instep/base/host.h"
#include "instep/hlo/type.h"

namespace instep::transport {

enum class Reduce : uint8_t { kSum, kMean, kProduct, kMin, kMax, kAnd, kOr, kXor };

// Arrays are flat here. Those that are split or joined hold one equal part for each rank, in order.
enum class Kind : uint8_t {
  kBarrier,
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  // Each rank gets the arrays of the rank that `route` names for it, or zeros for -1.
  kFetch,
  // Messages between pairs. `route` holds an ordinal and a tag for each input, which is sent, and
  // then for each output, which is received.
  kExchange,
};

struct Buffer {
  hlo::DType dtype;
  std::byte* data;
  int64_t count;
};

struct Call {
  Kind kind = Kind::kBarrier;
  Reduce op = Reduce::kSum;
  // The group's ordinals, by rank.
  std::span<const int64_t> members;
  std::span<const int64_t> route;
  // All that the members must agree on, in the user's terms. They compare it.
  std::string_view description;
  Line line = unknown_line();
  // An output may be its input's memory.
  std::span<const Buffer> inputs;
  std::span<const Buffer> outputs;
};

}  // namespace instep::transport
