#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include "instep/transport/call.h"
#include "instep/transport/message.h"
#include "instep/transport/shared_memory.h"

namespace instep::transport {

using Seconds = std::chrono::duration<double>;

// INSTEP_TIMEOUT: how long a replica waits for a peer that is alive.
Seconds timeout_from_environment();

struct Wait {
  int ordinal;
  uint64_t id;
  double seconds;
};

using Cycle = std::vector<Wait>;

// A replica's channels to all the others, and the waiting on them. No wait here is silent or
// endless. After the first failure every call throws it, since the replicas are no longer in step.
class Peers {
 public:
  using Ordinals = c10::SmallVector<int, 8>;

  // `channels` is by ordinal, with null for this replica and for those that are absent.
  Peers(int ordinal, std::shared_ptr<Segment> own, std::vector<std::unique_ptr<Channel>> channels,
        Seconds timeout);

  int ordinal() const { return ordinal_; }
  int size() const { return static_cast<int>(channels_.size()); }
  Channel& channel(int64_t ordinal) const { return *channels_[ordinal]; }
  Status status_of(int ordinal) const;
  // Only a rehearsal has replicas that are absent.
  bool is_present(int64_t ordinal) const { return ordinal == ordinal_ || channels_[ordinal]; }

  // Moves what a peer has sent outside collectives to its letters, so that the peer can go on.
  // Returns the message of a collective, if one is next.
  const MessageHeader* collect_letters(int peer);
  std::deque<Letter>& letters_from(int peer) { return letters_[peer]; }

  // What the replicas must do besides the usual. It ends each error that a broken rule may explain.
  void set_rule(std::string rule) { rule_ = std::move(rule); }
  const std::string& rule() const { return rule_; }

  // Returns once `holding_up` names nobody.
  void wait(const Call& call, c10::function_ref<Ordinals()> holding_up);
  // For a wait that goes on in an accelerator. Raises if a member is lost, or the time is up.
  void watch(const Call& call, Seconds waited);

  // Tells the peers, unless it has already left or failed. Any thread may call these.
  void leave();
  void fail(const std::string& reason);
  // Fails, and throws the first failure.
  [[noreturn]] void raise(const std::string& reason);
  // Throws the failure, if there was one.
  void check();

 private:
  void wait_slowly(const Call& call, c10::function_ref<Ordinals()> holding_up);
  void check_peer(const Call& call, int peer, c10::function_ref<Ordinals()> holding_up);
  [[noreturn]] void raise_for_end(const Call& call, int peer, const Status& status);
  // The waits that lead from this replica back to one of them, or nothing.
  Cycle find_cycle() const;
  std::string whereabouts(int ordinal) const;
  void publish(const Status& status);

  int ordinal_;
  std::shared_ptr<Segment> own_;
  std::vector<std::unique_ptr<Channel>> channels_;
  std::vector<std::deque<Letter>> letters_;
  Seconds timeout_;
  uint64_t waits_ = 0;
  std::string rule_;

  std::mutex mutex_;
  std::atomic<bool> has_ended_ = false;
};

// Such as "all_reduce(float32[4], sum) at train.py:12".
std::string describe(const Call& call);

}  // namespace instep::transport
