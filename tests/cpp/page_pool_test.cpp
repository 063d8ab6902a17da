#include "instep/pjrt/page_pool.h"

#include <gtest/gtest.h>

namespace instep::pjrt {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20U;

TEST(PagePool, GivesAFreedBlockOutAgain) {
  PagePool pool;
  void* block = pool.allocate(kMebibyte);
  EXPECT_TRUE(pool.release(block));
  EXPECT_EQ(pool.allocate(kMebibyte), block);
  EXPECT_EQ(pool.usage().peak, kMebibyte);
  EXPECT_FALSE(pool.release(&pool));
}

TEST(PagePool, SpareBlocksOfManySizesDoNotPileUp) {
  PagePool pool;
  for (size_t size = 1; size <= 100; ++size) pool.release(pool.allocate(size * kMebibyte));
  EXPECT_LE(pool.usage().spare, (100 + 32) * kMebibyte);
  pool.drop_spare_blocks();
  EXPECT_EQ(pool.usage().spare, 0);
}

TEST(PagePool, LendsPartOfALargerBlockAndCountsThatPart) {
  PagePool pool;
  void* block = pool.allocate(8 * kMebibyte);
  pool.release(block);
  EXPECT_EQ(pool.allocate_at_least(6 * kMebibyte), block);
  EXPECT_EQ(pool.usage().in_use, 6 * kMebibyte);
  pool.release(block);
  EXPECT_EQ(pool.allocate(8 * kMebibyte), block);
}

TEST(PagePool, ReturnsNullWhenTheSystemRefuses) {
  PagePool pool;
  EXPECT_EQ(pool.allocate(size_t{1} << 60U), nullptr);
  EXPECT_EQ(pool.usage().peak, 0);
}

}  // namespace
}  // namespace instep::pjrt
