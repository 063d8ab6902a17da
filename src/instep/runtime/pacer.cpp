#include "instep/runtime/pacer.h"

#include <algorithm>

namespace instep::runtime {

void Pacer::note_launch(uint64_t ticket, bool is_brief, bool has_effects) {
  // Replicas wait for each other, so they should record together. Their tickets may differ.
  const bool ends_peers_bursts = has_effects && ++steps_with_effects_ % kStepsInABurst == 0;
  if (!is_brief) {
    awaited_in_burst_ = burst_start_ = ticket;
  } else if (ends_peers_bursts || ticket - burst_start_ >= kStepsInABurst) {
    awaited_in_burst_ = ticket - (has_one_core_ ? 0 : left_running_);
    burst_start_ = ticket;
  }
  is_in_burst_ = is_brief;
}

uint64_t Pacer::ticket_to_await(uint64_t last_ticket) const {
  return is_in_burst_ ? awaited_in_burst_.load()
                      : last_ticket - std::min(last_ticket, left_running_);
}

}  // namespace instep::runtime
