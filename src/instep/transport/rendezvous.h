#pragma once

#include <functional>
#include <string>

#include <c10/util/intrusive_ptr.h>

#include "instep/transport/peers.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace instep::transport {

struct Rendezvous {
  int ordinal = 0;
  int size = 1;
  // Replicas share memory if they are on one machine, in the same namespaces, and agree on this.
  std::string node;
  // Replicas of different versions refuse each other.
  std::string version;
  // Called only if the job spans hosts. Makes a Gloo backend over all replicas.
  std::function<c10::intrusive_ptr<c10d::Backend>()> connect_hosts;
  // For a rehearsal, the only replicas that are there. In each collective, the first member that is
  // there stands in for the others. Empty means all.
  std::vector<int> cast;
};

// Returns once every replica has joined, after which the store is no longer needed.
std::shared_ptr<Peers> join_peers(c10d::Store& store, const Rendezvous& rendezvous);

}  // namespace instep::transport
