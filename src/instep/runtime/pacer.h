#pragma once

#include <atomic>
#include <cstdint>

namespace instep::runtime {

// Decides how far the host may run ahead of the device.
// Steps that the target finds brief go in bursts.
class Pacer {
 public:
  static constexpr uint64_t kStepsInABurst = 16;

  Pacer(uint64_t steps_in_flight, int64_t cores)
      : left_running_(steps_in_flight - 1), has_one_core_(cores == 1) {}

  // One thread at a time calls these two.
  void note_all_done(uint64_t last_ticket) { burst_start_ = last_ticket; }
  void note_launch(uint64_t ticket, bool is_brief, bool has_effects);
  // Whether the latest step should leave the core to the recording of the next ones.
  bool defers() const { return is_in_burst_ && has_one_core_; }
  // The task that must be done before the host goes on.
  uint64_t ticket_to_await(uint64_t last_ticket) const;

 private:
  uint64_t left_running_;
  bool has_one_core_;
  uint64_t steps_with_effects_ = 0;
  // The ticket before the burst's first.
  uint64_t burst_start_ = 0;
  std::atomic<bool> is_in_burst_ = false;
  std::atomic<uint64_t> awaited_in_burst_ = 0;
};

}  // namespace instep::runtime
