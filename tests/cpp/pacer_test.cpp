#include "instep/runtime/pacer.h"

#include <gtest/gtest.h>

#include "instep/target/cpu/bursts.h"

namespace instep::runtime {
namespace {

// Launches steps in turn, and tells what the host waits for after the last.
class Host {
 public:
  explicit Host(int64_t cores) : pacer_(/*steps_in_flight=*/2, cores) {}

  uint64_t launch(int count, bool is_brief, bool has_effects = false) {
    for (int i = 0; i < count; ++i) pacer_.note_launch(++ticket_, is_brief, has_effects);
    return pacer_.ticket_to_await(ticket_);
  }
  void catch_up() { pacer_.note_all_done(ticket_); }
  bool defers() const { return pacer_.defers(); }

 private:
  Pacer pacer_;
  uint64_t ticket_ = 0;
};

TEST(Pacer, LongStepsAreTwoInFlight) {
  Host host(1);
  EXPECT_EQ(host.launch(0, false), 0);
  EXPECT_EQ(host.launch(5, false), 4);
  EXPECT_FALSE(host.defers());
}

TEST(Pacer, OneCoreTakesTurnsBetweenBursts) {
  Host host(1);
  EXPECT_EQ(host.launch(15, true), 0);
  EXPECT_TRUE(host.defers());
  EXPECT_EQ(host.launch(1, true), 16);
  EXPECT_EQ(host.launch(15, true), 16);
}

TEST(Pacer, ABurstStartsWhenTheDeviceHasCaughtUp) {
  Host host(1);
  host.launch(10, true);
  host.catch_up();
  EXPECT_EQ(host.launch(15, true), 0);
  EXPECT_EQ(host.launch(1, true), 26);
}

TEST(Pacer, MoreCoresKeepAStepRunning) {
  Host host(2);
  EXPECT_EQ(host.launch(16, true), 15);
  EXPECT_FALSE(host.defers());
}

TEST(Pacer, LongStepsDoNotHideInABurst) {
  Host host(2);
  for (uint64_t ticket = 1; ticket < 40; ticket += 2) {
    host.launch(1, false);
    EXPECT_EQ(host.launch(1, true), ticket);
  }
}

TEST(Pacer, ReplicasEndBurstsTogetherAfterOneHasLaunchedMore) {
  Host first(1);
  Host second(1);
  first.launch(3, true);
  for (const uint64_t steps : {16, 32, 48}) {
    EXPECT_EQ(first.launch(16, true, true), steps + 3);
    EXPECT_EQ(second.launch(16, true, true), steps);
  }
}

TEST(Pacer, ABriefStepIsShortAndSmall) {
  using std::chrono::milliseconds;
  EXPECT_TRUE(target::suits_bursts({.inputs = {{hlo::DType::kF32, {1000}}}}, milliseconds(5)));
  EXPECT_FALSE(target::suits_bursts({.inputs = {{hlo::DType::kF32, {1000}}}}, milliseconds(50)));
  EXPECT_FALSE(target::suits_bursts({.inputs = {{hlo::DType::kF32, {1 << 22}}}}, milliseconds(5)));
}

}  // namespace
}  // namespace instep::runtime
