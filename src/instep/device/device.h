#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include "instep/hlo/builder.h"
#include "instep/lower/plan.h"
#include "instep/runtime/executor.h"
#include "instep/runtime/platform.h"

namespace instep::runtime {
class PluginEngine;
}

namespace instep::device {

struct Settings {
  // Asked when a device starts, with no lock held.
  std::function<runtime::Platform()> choose_platform;
  // Off, the CPU runs the plain StableHLO that other platforms get. Tests hold the two equal.
  std::atomic<bool> use_cpu_kernels = true;
  // Each float32 result is rounded to this, and keeps its dtype, as under torch_xla's XLA_USE_BF16.
  std::atomic<hlo::DType> narrowed_to = hlo::DType::kF32;
  // Storages up to this size keep a copy on the host, and integer ops on them run there.
  std::atomic<int64_t> host_bytes = int64_t{256} << 10U;
  // Scripts for any accelerator name their device by the replica's place on its host.
  std::atomic<int> local_rank = 0;
};

Settings& settings();

// Registers the lowerings with PyTorch, and chooses a plugin. It starts no client and no thread;
// the first use of a device does.
void initialize(std::string plugin_path);
void initialize(std::function<runtime::Platform()> choose_platform);

// One `xla` device. Devices last as long as the process. xla:0 is the process's own; the others
// belong to replicas that are threads.
class Device {
 public:
  static constexpr int kMostDevices = 127;

  // A negative index means the calling thread's current device.
  static Device& at(c10::DeviceIndex index);
  static Device& current() { return at(-1); }
  // Those that have been started.
  static std::vector<Device*> all();
  // Devices of one client, which can run native collectives among them. The same for the same size.
  static std::vector<Device*> team(int size);
  static std::vector<Device*> team(int size, const runtime::Platform& platform);
  // Starts xla:0 on this engine, in place of a plugin's. It must not have started.
  static void adopt(std::shared_ptr<runtime::Engine> engine);
  // Null if it has not started.
  static Device* find(c10::DeviceIndex index);

  c10::Device id() const { return {c10::DeviceType::XLA, index_}; }
  runtime::Executor& executor() { return executor_; }
  target::Target target() const;
  // Follows torch.set_float32_matmul_precision, if the target does.
  hlo::Precision precision() const;
  // Null if its engine was adopted.
  const runtime::PluginEngine* plugin_engine() const;
  // On the CPU, that of the whole process.
  pjrt::MemoryUsage memory() const;

  // Returns whether it is the op's first.
  bool count_fallback(const std::string& op);
  std::map<std::string, int64_t> fallbacks();

  // These are guarded by the recording lock.
  // The step in which a backward pass last ran.
  int64_t backward_step = -1;
  // The autograd node that last recomputed activations, by its number.
  int64_t recomputing_node = -1;
  // The step in which an optimizer makes its state.
  int64_t new_state_step = -1;

 private:
  Device(c10::DeviceIndex index, std::shared_ptr<runtime::Engine> engine, int place);

  c10::DeviceIndex index_;
  int place_;
  runtime::Executor executor_;
  std::mutex mutex_;
  std::map<std::string, int64_t> fallbacks_;
};

// The calling thread's current device.
c10::DeviceIndex& current_index();

}  // namespace instep::device
