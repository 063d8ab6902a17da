#include "instep/runtime/platform.h"

#include <csignal>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include "instep/base/text.h"
#include "instep/pjrt/ffi.h"
#include "instep/pjrt/key_value_store.h"
#include "instep/pjrt/plugin_heap.h"

namespace instep::runtime {
namespace {

std::shared_ptr<const pjrt::Client> host_client(const std::string& plugin_path, int device_count) {
  const pjrt::Plugin& plugin = pjrt::Plugin::load(plugin_path);
  static std::once_flag once;
  std::call_once(once, [&] { pjrt::redirect_heap(plugin); });
  pjrt::register_handlers(plugin);
  return std::make_shared<pjrt::Client>(
      plugin, pjrt::ClientOptions{{"cpu_device_count", int64_t{device_count}}});
}

// XLA aborts the process if devices that share a few cores reach a collective 40 s apart. It takes
// that limit from XLA_FLAGS alone, which it reads once. Other builds of XLA must not inherit it.
std::shared_ptr<const pjrt::Client> patient_host_client(const std::string& plugin_path,
                                                        int device_count) {
  constexpr int kPatienceSeconds = 3600;
  const char* const found = std::getenv("XLA_FLAGS");
  const std::optional given = found ? std::optional<std::string>(found) : std::nullopt;
  const auto restore = c10::make_scope_exit(
      [&] { given ? setenv("XLA_FLAGS", given->c_str(), 1) : unsetenv("XLA_FLAGS"); });
  setenv("XLA_FLAGS",
         text("--xla_cpu_collective_call_warn_stuck_timeout_seconds=", kPatienceSeconds,
              " --xla_cpu_collective_call_terminate_timeout_seconds=", kPatienceSeconds, " ",
              given.value_or(""))
             .c_str(),
         1);
  auto client = host_client(plugin_path, device_count);
  client->compile("func.func @main() { return }", {});
  return client;
}

// A client owns its chips, so a process has only one.
std::shared_ptr<const pjrt::Client> accelerator_client(const Platform& platform) {
  static std::mutex mutex;
  static auto* clients = new std::map<std::string, std::shared_ptr<const pjrt::Client>>;
  const std::scoped_lock lock(mutex);
  auto& client = (*clients)[platform.plugin_path];
  if (client) return client;
  // CUDA's errors at the start only point to its log.
  setenv("TF_CPP_MIN_LOG_LEVEL", "1", /*overwrite=*/0);
  // libtpu installs its own, which ends the process before the script can save.
  struct sigaction on_sigterm{};
  sigaction(SIGTERM, nullptr, &on_sigterm);
  const auto restore = c10::make_scope_exit([&] { sigaction(SIGTERM, &on_sigterm, nullptr); });
  const pjrt::Plugin& plugin = pjrt::Plugin::load(platform.plugin_path);
  try {
    client = std::make_shared<pjrt::Client>(plugin, platform.options, platform.store);
  } catch (const pjrt::Error& error) {
    TORCH_CHECK(false, "The plugin ", plugin.path(), " could not start: ", error.what(),
                plugin.path().find("cuda13") != std::string::npos
                    ? " CUDA 13 needs NVIDIA's driver 580 or later."
                    : "");
  }
  return client;
}

// A TPU numbers its chips by where they lie, whatever the order of the processes.
std::vector<int64_t> exchange_ids(const Platform& platform, const std::vector<int64_t>& own) {
  const auto key = [](int ordinal) { return text("device of replica ", ordinal); };
  platform.store->put(key(platform.ordinal), join(own, " "));
  const std::chrono::duration<double> timeout(platform.timeout_seconds);
  std::vector<int64_t> ids;
  for (int ordinal = 0; ordinal < platform.size; ++ordinal) {
    std::istringstream theirs(platform.store->get(key(ordinal), timeout));
    for (int64_t id = 0; theirs >> id;) ids.push_back(id);
    TORCH_CHECK_VALUE(ids.size() == (ordinal + 1) * own.size(), "The hosts ", platform.ordinal,
                      " and ", ordinal, " drive different numbers of devices. Show each as many.");
  }
  TORCH_CHECK(std::set(ids.begin(), ids.end()).size() == ids.size(), "The plugin ",
              platform.plugin_path, " gave the replicas the devices [", join(ids),
              "], so it has not joined their processes. Launch them with threads=True.");
  return ids;
}

}  // namespace

Devices open_devices(const Platform& platform, int places) {
  const bool is_cpu = target::is_cpu_plugin(platform.plugin_path);
  const auto cpu_client = platform.spmd_devices > 0 ? patient_host_client : host_client;
  Devices devices{.client = is_cpu ? cpu_client(platform.plugin_path, places)
                                   : accelerator_client(platform)};
  const pjrt::Client& client = *devices.client;
  const auto found = client.devices();
  TORCH_CHECK_VALUE(std::ssize(found) >= places, "This host has too few devices for ", places,
                    " replicas: ", client.platform(), " has ", found.size(), ".");
  const size_t first = platform.store && places == 1 ? platform.local_ordinal % found.size() : 0;
  for (PJRT_Device* device : found.subspan(first, places)) {
    devices.own.push_back(device);
    devices.ids.push_back(client.describe(device).id);
  }
  if (platform.store) devices.ids = exchange_ids(platform, devices.ids);
  devices.target = is_cpu ? target::cpu()
                          : target::of_accelerator(client.platform())
                                .for_job(static_cast<int>(devices.ids.size()),
                                         client.describe(found[0]).capability);
  return devices;
}

}  // namespace instep::runtime
