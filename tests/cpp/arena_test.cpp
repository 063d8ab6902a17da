#include "instep/interpreter/arena.h"

#include <random>
#include <vector>

#include <gtest/gtest.h>

namespace instep::interpreter {
namespace {

TEST(Arena, JoinsNeighbouringGaps) {
  Arena arena;
  const int64_t first = arena.take(640);
  const int64_t second = arena.take(640);
  arena.take(64);
  arena.give_back(first, 640);
  arena.give_back(second, 640);
  EXPECT_EQ(arena.take(1280), first);
  EXPECT_EQ(arena.size(), 1344);
}

TEST(Arena, LiveArraysAreAlignedAndNeverOverlap) {
  std::mt19937 draw(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  Arena arena;
  std::vector<std::pair<int64_t, int64_t>> live;
  for (int turn = 0; turn < 2000; ++turn) {
    if (!live.empty() && draw() % 2 == 0) {
      std::swap(live[draw() % live.size()], live.back());
      arena.give_back(live.back().first, live.back().second);
      live.pop_back();
      continue;
    }
    const auto bytes = static_cast<int64_t>(draw() % 5000 + 1);
    const int64_t offset = arena.take(bytes);
    ASSERT_EQ(offset % Arena::kAlignment, 0);
    ASSERT_LE(offset + bytes, arena.size());
    for (const auto& [start, length] : live)
      ASSERT_TRUE(offset + bytes <= start || start + length <= offset);
    live.emplace_back(offset, bytes);
  }
}

}  // namespace
}  // namespace instep::interpreter
