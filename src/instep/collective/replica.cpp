#include "instep/collective/replica.h"

#include <algorithm>
#include <array>
#include <set>

#include "instep/advice/strict.h"
#include "instep/collective/courier.h"
#include "instep/collective/lockstep.h"
#include "instep/collective/messages.h"

namespace instep::collective {
namespace {

std::string words_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

Replica& Replica::at(c10::DeviceIndex index) {
  static auto* replicas = [] {
    auto* all = new std::array<Replica, device::Device::kMostDevices + 1>;
    for (size_t i = 0; i < all->size(); ++i) (*all)[i].index_ = static_cast<c10::DeviceIndex>(i);
    return all;
  }();
  return (*replicas)[index < 0 ? device::current_index() : index];
}

Replica& Replica::of(const at::Tensor& tensor) {
  return tensor.is_xla() ? at(tensor.device().index()) : current();
}

void Replica::join(std::shared_ptr<transport::Peers> peers, bool shares_client) {
  is_strict_ = advice::is_strict_by_environment();
  peers_ = std::move(peers);
  shares_client_ = shares_client;
  team_ = hlo::dim_range(0, size());
  courier_ = nullptr;
  serials_ = 0;
  ++job_number_;
  must_watch_steps_ = true;
}

bool Replica::is_in_lockstep() const { return is_strict_ || !device().target().calls_transport; }

device::Device& Replica::device() const {
  device::Device& own = device::Device::at(index_);
  if (!must_watch_steps_.exchange(false)) return own;
  if (is_in_lockstep()) peers_->set_rule(std::string(Lockstep::kRule));
  // Peers would wait for ever for the collectives of a step that did not run. If a collective was
  // what failed, the transport's own error is the one to report.
  own.executor().join_job(
      std::make_shared<Lockstep>(*this), [peers = peers_](std::exception_ptr failure) {
        try {
          peers->check();
        } catch (const c10::DistBackendError&) {
          return std::current_exception();
        }
        peers->fail(text("A step failed on replica ", peers->ordinal(), ": ", words_of(failure)));
        return failure;
      });
  return own;
}

void Replica::finish() {
  posted().run_for(hlo::dim_range(0, size()));
  if (device::Device::find(index_)) {
    device().executor().launch_effects();
    device().executor().wait();
  }
  if (peers_) peers_->leave();
}

void Replica::abandon(const std::string& reason) {
  posted_ = nullptr;
  courier_ = nullptr;
  if (peers_) peers_->fail(reason);
  if (device::Device::find(index_)) device().executor().discard_effects();
}

void Replica::set_team(const Group& team) {
  Group members = resolve(team, *this, "a pipeline");
  std::ranges::sort(members);
  device().executor().launch_effects();
  team_ = std::move(members);
}

Messages& Replica::posted() {
  if (!posted_) posted_ = std::make_shared<Messages>("send and recv");
  return *posted_;
}

Courier& Replica::courier() {
  if (!courier_) courier_ = std::make_shared<Courier>(*this);
  return *courier_;
}

Group resolve(const Group& group, const Replica& replica, std::string_view call) {
  if (group.empty()) return hlo::dim_range(0, replica.size());
  const std::set distinct(group.begin(), group.end());
  TORCH_CHECK_VALUE(distinct.size() == group.size() && *distinct.begin() >= 0 &&
                        *distinct.rbegin() < replica.size(),
                    call, ": the group [", join(group), "] must list distinct ordinals from 0 to ",
                    replica.size() - 1, ".");
  TORCH_CHECK_VALUE(distinct.contains(replica.ordinal()), call, ": replica ", replica.ordinal(),
                    " is not in the group [", join(group), "]. Only its members may call.");
  return group;
}

int64_t rank_in(const Group& resolved, const Replica& replica) {
  return std::ranges::find(resolved, replica.ordinal()) - resolved.begin();
}

}  // namespace instep::collective
