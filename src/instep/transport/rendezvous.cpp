#include "instep/transport/rendezvous.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "instep/transport/algorithms.h"
#include "instep/transport/gloo.h"

namespace instep::transport {
namespace {

// A host that sends not even a heartbeat for this long is gone, however slow its job.
constexpr Seconds kLongestSilence{60};

// What a replica tells the others through the store, a line for each field. The version comes
// first, so that any two versions can read that much of each other.
struct Card {
  std::string version;
  std::string host;
  Segment::Address address{};
};

std::string this_host(const std::string& node) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return text(boot, std::filesystem::read_symlink("/proc/self/ns/pid", ignored),
              std::filesystem::read_symlink("/proc/self/ns/net", ignored), geteuid(), " ", node);
}

std::string key_of(int ordinal) { return text("instep/replica/", ordinal); }

std::map<int, Card> collect_cards(c10d::Store& store, const std::vector<int>& cast,
                                  Seconds timeout) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<int> absent = cast;
  host().wait([&] {
    std::erase_if(absent, [&](int ordinal) { return store.check({key_of(ordinal)}); });
    if (absent.empty()) return true;
    TORCH_CHECK_WITH(DistBackendError, std::chrono::steady_clock::now() - start < timeout,
                     "Replica ", join(absent), " did not join within INSTEP_TIMEOUT, ",
                     timeout.count(), " s.");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return false;
  });
  std::map<int, Card> cards;
  for (const int ordinal : cast) {
    std::istringstream lines(store.get_to_str(key_of(ordinal)));
    Card& card = cards[ordinal];
    std::getline(std::getline(lines, card.version), card.host) >> card.address.process >>
        card.address.descriptor;
  }
  return cards;
}

}  // namespace

std::shared_ptr<Peers> join_peers(c10d::Store& store, const Rendezvous& rendezvous) {
  const auto& [ordinal, size, node, version, connect_hosts, given_cast] = rendezvous;
  const hlo::Dims everyone = hlo::dim_range(0, size);
  const auto cast =
      given_cast.empty() ? std::vector<int>(everyone.begin(), everyone.end()) : given_cast;
  const Seconds timeout = timeout_from_environment();
  const auto own = std::make_shared<Segment>(size);
  store.set(key_of(ordinal), text(version, "\n", this_host(node), "\n", own->address().process, " ",
                                  own->address().descriptor));
  std::map<int, Card> cards = collect_cards(store, cast, timeout);

  bool spans_hosts = false;
  for (const int peer : cast) {
    TORCH_CHECK_WITH(DistBackendError, cards[peer].version == version, "Replica ", ordinal,
                     " runs Instep ", version, " and replica ", peer, " runs ", cards[peer].version,
                     ". Install the same version on every host.");
    spans_hosts |= cards[peer].host != cards[ordinal].host;
  }
  const c10::intrusive_ptr<c10d::Backend> gloo = spans_hosts ? connect_hosts() : nullptr;
  std::vector<std::unique_ptr<Channel>> channels(size);
  for (const int peer : cast) {
    if (peer == ordinal) continue;
    channels[peer] = cards[peer].host == cards[ordinal].host
                         ? shared_memory_channel(own, ordinal, cards[peer].address, peer, size)
                         : gloo_channel(gloo, own, peer, std::min(timeout, kLongestSilence));
  }
  auto peers = std::make_shared<Peers>(ordinal, own, std::move(channels), timeout);

  // Nobody may exit before all have opened its segment.
  host().wait([&] {
    run(*peers, {.members = everyone, .description = "start-up"});
    return true;
  });
  return peers;
}

}  // namespace instep::transport
