#pragma once

#include <unordered_map>

#include "instep/collective/replica.h"

namespace instep::collective {

// An accelerator may hang if replicas enter a collective from different programs. So before each
// joint step, the hosts compare digests of what they are about to launch. If those differ, each
// runs its step in pieces, and they meet in programs that hold nothing but a collective.
class Lockstep final : public runtime::Gate {
 public:
  // It ends each error about replicas that disagree.
  static constexpr std::string_view kRule =
      " On a TPU or GPU, and under --strict, all replicas of the job, or of a pipeline's stage, "
      "must make each collective of "
      "device tensors, each in its own group. For one that only some make, pass CPU tensors. "
      "What is sent from the device must be received on it.";

  explicit Lockstep(const Replica& replica) : replica_(replica) {}

  Admission admit(const graph::Step& step, const std::function<void()>& build) override;
  void confirm(const graph::Step& step) override;
  void refuse(const graph::Step& step) override;
  void watch(const graph::Program& program, std::chrono::duration<double> running) const override;

 private:
  const Replica& replica_;
  // By a hash of all replicas' digests.
  std::unordered_map<uint64_t, std::string> differences_;
};

}  // namespace instep::collective
