#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "instep/device/device.h"
#include "instep/transport/peers.h"

namespace instep::collective {

class Courier;
class Messages;

// Some replicas, by their ordinals in the order of their ranks. Empty stands for all.
using Group = std::vector<int64_t>;

// A device's place in a job. It hangs off the device, not the thread, because autograd runs
// backward on threads of its own.
class Replica {
 public:
  // A negative index means the current device. One that has joined no job is alone in its own.
  static Replica& at(c10::DeviceIndex index);
  static Replica& current() { return at(-1); }
  // For a CPU tensor, the current one.
  static Replica& of(const at::Tensor& tensor);

  // With `shares_client`, every member is a device of one client, in the order of the ordinals.
  // It starts no client and no thread, so a replica that has only joined may still fork.
  void join(std::shared_ptr<transport::Peers> peers, bool shares_client);
  // Runs the collectives that are still recorded, waits for the device, and tells the peers.
  void finish();
  // Tells the peers, so that they raise at once and with this reason.
  void abandon(const std::string& reason);

  c10::DeviceIndex index() const { return index_; }
  device::Device& device() const;
  int ordinal() const { return peers_ ? peers_->ordinal() : 0; }
  int size() const { return peers_ ? peers_->size() : 1; }
  bool has_peers() const { return peers_ != nullptr; }
  transport::Peers& peers() const { return *peers_; }
  bool shares_client() const { return shares_client_; }
  // Whether its team must launch each collective of the device together, in equal programs. So
  // it is on an accelerator, and wherever INSTEP_STRICT was set at joining.
  bool is_in_lockstep() const;
  // The replicas that are meant to run the same programs as this one, in rising order. All, unless
  // a pipeline has made them those of its stage.
  const Group& team() const { return team_; }
  void set_team(const Group& team);

  // 1, 2, 3 and so on within a job, so replicas that make things in one order number them alike.
  int next_serial() { return ++serials_; }
  // Tells this job from earlier ones on the same device.
  int job_number() const { return job_number_; }

  // The sends and receives that were started but not yet run.
  Messages& posted();
  Courier& courier();

 private:
  c10::DeviceIndex index_ = 0;
  std::shared_ptr<transport::Peers> peers_;
  bool shares_client_ = false;
  bool is_strict_ = false;
  mutable std::atomic<bool> must_watch_steps_ = false;
  int serials_ = 0;
  int job_number_ = 0;
  Group team_{0};
  std::shared_ptr<Messages> posted_;
  std::shared_ptr<Courier> courier_;
};

// Spells out an empty group, and checks that the replica may use it in `call`.
Group resolve(const Group& group, const Replica& replica, std::string_view call);
int64_t rank_in(const Group& resolved, const Replica& replica);

}  // namespace instep::collective
