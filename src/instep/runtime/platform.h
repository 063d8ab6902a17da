#pragma once

#include <memory>
#include <string>
#include <vector>

#include "instep/pjrt/client.h"
#include "instep/target/target.h"

namespace instep::runtime {

// A plugin, and what this process must tell it.
struct Platform {
  std::string plugin_path;
  pjrt::ClientOptions options;

  // Under SPMD, how many devices this process drives. Otherwise zero.
  int spmd_devices = 0;
  // For an accelerator under SPMD, the plugin to ask how Shardy divides a program, if it is
  // installed. That question has a parameter for every array, which a chip's compiler may find too
  // large.
  std::string cpu_plugin_path;

  // The rest is for accelerators that join the processes of a job.
  std::shared_ptr<pjrt::KeyValueStore> store;
  int ordinal = 0;
  int size = 1;
  // Chooses the device, if the plugin shows every process all of the host's.
  int local_ordinal = 0;
  double timeout_seconds = 0;
};

// A started platform.
struct Devices {
  std::shared_ptr<const pjrt::Client> client;
  target::Target target{};
  // By place.
  std::vector<PJRT_Device*> own;
  // For each of the job's devices, by process and place, the number by which the client knows it.
  std::vector<int64_t> ids;
};

// If the job has other processes, it returns once they have all called it too.
Devices open_devices(const Platform& platform, int places);

}  // namespace instep::runtime
