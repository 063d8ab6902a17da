#include "instep/collective/quorum.h"

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>

namespace instep::collective {
namespace {

struct Meeting {
  size_t present = 0;
  uint64_t completed = 0;
  std::condition_variable has_completed;
};

}  // namespace

void await_quorum(const Replica& replica, std::span<const int64_t> members) {
  static std::mutex mutex;
  static auto* meetings = new std::map<Group, Meeting>;
  // By device index, which tells one client's replicas from another's.
  Group devices(members.begin(), members.end());
  for (int64_t& member : devices) member += replica.index() - replica.ordinal();

  std::unique_lock lock(mutex);
  Meeting& meeting = (*meetings)[devices];
  const uint64_t before = meeting.completed;
  if (++meeting.present == members.size()) {
    meeting.present = 0;
    ++meeting.completed;
    meeting.has_completed.notify_all();
  }
  while (!meeting.has_completed.wait_for(lock, std::chrono::milliseconds(50),
                                         [&] { return meeting.completed != before; })) {
    // They have all passed the barrier or failed in it, so this wait is short.
    for (const int64_t member : members) {
      const transport::Status status = replica.peers().status_of(static_cast<int>(member));
      if (!status.is_final()) continue;
      --meeting.present;
      replica.peers().raise(std::string(status.words.view()));
    }
  }
}

}  // namespace instep::collective
