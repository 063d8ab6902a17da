#include "instep/transport/peers.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <ranges>
#include <thread>

#include <c10/util/Exception.h>

namespace instep::transport {
namespace {

using Clock = std::chrono::steady_clock;
using State = Status::State;

// Yielding gives the core to whoever can use it, and answers sooner than a sleeper can be woken.
constexpr auto kYieldFor = std::chrono::microseconds(300);
constexpr auto kInspectEvery = std::chrono::milliseconds(50);
// Statuses from other hosts lag, so a cycle counts only once it has stood this long.
constexpr double kDeadlockSeconds = 2;
constexpr auto kWarnAfter = std::chrono::seconds(60);

bool have_same_waits(const Cycle& a, const Cycle& b) {
  return std::ranges::equal(
      a, b, [](const Wait& x, const Wait& y) { return x.ordinal == y.ordinal && x.id == y.id; });
}

// By its own clock: a replica that is paused, or cut off, only seems to be waiting.
bool has_waited_on(const Wait& now, const Wait& before) {
  return now.seconds - before.seconds > kDeadlockSeconds;
}

Status status_with(State state, std::string_view words) {
  Status status{.state = state};
  status.words.assign(words);
  return status;
}

}  // namespace

Seconds timeout_from_environment() {
  const char* given = std::getenv("INSTEP_TIMEOUT");
  if (!given || !*given) return Seconds(1800);
  char* end = nullptr;
  const double seconds = std::strtod(given, &end);
  TORCH_CHECK_VALUE(*end == '\0' && seconds > 0, "INSTEP_TIMEOUT is \"", given,
                    "\". Set it to a positive number of seconds, such as 1800.");
  // Longer ones, such as inf, would overflow the clocks that they are added to.
  constexpr double kTenYears = 10 * 365 * 24 * 3600;
  return Seconds(std::min(seconds, kTenYears));
}

std::string describe(const Call& call) {
  constexpr size_t kLongest = 300;
  return text(call.description.substr(0, kLongest), call.description.size() > kLongest ? "..." : "",
              " at ", *call.line);
}

Peers::Peers(int ordinal, std::shared_ptr<Segment> own,
             std::vector<std::unique_ptr<Channel>> channels, Seconds timeout)
    : ordinal_(ordinal),
      own_(std::move(own)),
      channels_(std::move(channels)),
      letters_(channels_.size()),
      timeout_(timeout) {}

const MessageHeader* Peers::collect_letters(int peer) {
  Channel* const from = channels_[peer].get();
  while (const std::byte* message = from ? from->peek() : nullptr) {
    const auto* header = reinterpret_cast<const MessageHeader*>(message);
    if (header->purpose == MessageHeader::Purpose::kCollective) return header;
    const std::byte* payload = message + sizeof(MessageHeader);
    letters_[peer].push_back({*header, {payload, payload + header->payload_size}});
    from->pop();
  }
  return nullptr;
}

void Peers::wait(const Call& call, c10::function_ref<Ordinals()> holding_up) {
  if (holding_up().empty()) return;
  for (const auto until = Clock::now() + kYieldFor; Clock::now() < until;) {
    std::this_thread::yield();
    if (holding_up().empty()) return;
  }
  wait_slowly(call, holding_up);
}

void Peers::wait_slowly(const Call& call, c10::function_ref<Ordinals()> holding_up) {
  const auto start = Clock::now();
  auto inspected = start;
  Cycle cycle;
  bool has_warned = false;
  ++waits_;
  // Replicas that wait together give up together. The first to do so saw where all of them were.
  const auto give_up = [&](const std::string& reason) {
    for (int each = 0; each < size(); ++each) {
      const Status status = status_of(each);
      if (status.state == State::kFailed) raise(std::string(status.words.view()));
    }
    raise(reason + rule_);
  };
  for (Ordinals late = holding_up(); !late.empty(); late = holding_up()) {
    own_->sleep(kInspectEvery, [&] {
      // A member may be waiting for one who is sending to this replica.
      for (int peer = 0; peer < size(); ++peer) {
        if (std::ranges::count(call.members, peer) == 0) collect_letters(peer);
      }
      return holding_up().empty();
    });
    check();
    const auto now = Clock::now();
    if (now - inspected < kInspectEvery) continue;
    inspected = now;

    for (const int peer : late) check_peer(call, peer, holding_up);
    Status waiting = status_with(State::kWaiting, describe(call));
    waiting.waiting_for = late[0];
    waiting.wait_id = waits_;
    waiting.waited_seconds = Seconds(now - start).count();
    publish(waiting);

    if (Cycle found = find_cycle(); !have_same_waits(found, cycle)) {
      cycle = std::move(found);
    } else if (!found.empty() && std::ranges::equal(found, cycle, has_waited_on)) {
      give_up(text("The replicas wait for each other:\n",
                   join(cycle | std::views::transform(&Wait::ordinal), "",
                        [&](int each) { return whereabouts(each); }),
                   "Every member of a group must call its collectives with the same group, in the "
                   "same order."));
    }
    const auto report = [&] {
      return text(
          "Replica ", ordinal_, " has waited ", static_cast<int64_t>(Seconds(now - start).count()),
          " s for replica ", join(late), ":\n",
          join(std::views::iota(0, size()), "", [&](int each) { return whereabouts(each); }));
    };
    if (now - start > timeout_) {
      give_up(
          report() +
          "Every replica must call each collective. If one is only slow, raise INSTEP_TIMEOUT.");
    }
    if (now - start > kWarnAfter && !std::exchange(has_warned, true)) {
      std::cerr << text("instep: ", report(), "It gives up after INSTEP_TIMEOUT, ",
                        timeout_.count(), " s.\n");
    }
  }
  if (inspected != start) publish({});
}

void Peers::check_peer(const Call& call, int peer, c10::function_ref<Ordinals()> holding_up) {
  const Status status = channel(peer).status();
  // It may have done its part just before it ended.
  if (!status.is_final() || std::ranges::count(holding_up(), peer) == 0) return;
  raise_for_end(call, peer, status);
}

void Peers::watch(const Call& call, Seconds waited) {
  check();
  for (const int64_t member : call.members) {
    const Status status = status_of(static_cast<int>(member));
    // One that has left has done its part.
    if (status.is_final() && status.state != State::kLeft)
      raise_for_end(call, static_cast<int>(member), status);
  }
  if (waited <= timeout_) return;
  raise(text("The device of replica ", ordinal_, " has spent ",
             static_cast<int64_t>(waited.count()), " s in the step that holds ", describe(call),
             ". Check the links between the devices. If it is only slow, raise INSTEP_TIMEOUT."));
}

void Peers::raise_for_end(const Call& call, int peer, const Status& status) {
  if (status.state == State::kFailed) raise(std::string(status.words.view()));
  const std::string waiter = text("replica ", ordinal_, " waited for it in ", describe(call));
  if (status.state == State::kLeft) {
    raise(text("Replica ", peer, " finished while ", waiter,
               ". Every replica must call each collective.", rule_));
  }
  if (status.state == State::kDead) {
    raise(text("Replica ", peer, " died while ", waiter,
               ". Its own output, or the kernel's log, may say why."));
  }
  raise(text("Replica ", peer, " stopped answering while ", waiter,
             ". Check its host and the network."));
}

Status Peers::status_of(int ordinal) const {
  if (!is_present(ordinal)) return {};
  return ordinal == ordinal_ ? own_->status() : channel(ordinal).status();
}

Cycle Peers::find_cycle() const {
  Cycle path;
  for (int next = ordinal_; std::ranges::count(path, next, &Wait::ordinal) == 0;) {
    const Status status = status_of(next);
    if (status.state != State::kWaiting) return {};
    path.push_back({.ordinal = next, .id = status.wait_id, .seconds = status.waited_seconds});
    next = status.waiting_for;
  }
  return path;
}

std::string Peers::whereabouts(int ordinal) const {
  if (!is_present(ordinal)) return {};
  const Status status = status_of(ordinal);
  if (status.state == State::kWaiting) {
    return text("  replica ", ordinal, " waits for replica ", status.waiting_for, " in ",
                status.words.view(), "\n");
  }
  return text("  replica ", ordinal,
              status.is_final() ? " has ended\n" : " is running, in no collective\n");
}

void Peers::publish(const Status& status) {
  std::unique_lock lock(mutex_);
  if (has_ended_) return;
  own_->publish(status);
  has_ended_ = status.is_final();
  if (!has_ended_) return;
  // Under the lock, so that no thread goes on to end the process before the peers have been told.
  own_->ring();
  for (const auto& channel : channels_) {
    if (channel) channel->close();
  }
}

void Peers::leave() { publish(status_with(State::kLeft, "This replica has left its job.")); }

void Peers::fail(const std::string& reason) { publish(status_with(State::kFailed, reason)); }

void Peers::raise(const std::string& reason) {
  fail(reason);
  C10_THROW_ERROR(DistBackendError, std::string(own_->status().words.view()));
}

void Peers::check() {
  if (has_ended_) raise({});
}

}  // namespace instep::transport
