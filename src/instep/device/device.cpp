#include "instep/device/device.h"

#include <array>

#include <ATen/Context.h>

#include "instep/advice/advisor.h"
#include "instep/device/registration.h"
#include "instep/pjrt/plugin_heap.h"
#include "instep/runtime/spmd_engine.h"

namespace instep::device {
namespace {

struct Table {
  std::mutex mutex;
  std::array<std::atomic<Device*>, Device::kMostDevices> devices{};
  // By plugin and size.
  std::map<std::pair<std::string, int>, std::vector<Device*>> teams;
  int next_index = 1;
};

Table& table() {
  static auto* devices = new Table;
  return *devices;
}

runtime::Platform chosen_platform() {
  TORCH_CHECK(settings().choose_platform,
              "The xla device has no plugin. Call instep::device::initialize first.");
  return settings().choose_platform();
}

}  // namespace

Settings& settings() {
  static auto* chosen = new Settings;
  return *chosen;
}

void initialize(std::string plugin_path) {
  initialize([path = std::move(plugin_path)] { return runtime::Platform{.plugin_path = path}; });
}

void initialize(std::function<runtime::Platform()> choose_platform) {
  settings().choose_platform = std::move(choose_platform);
  static std::once_flag once;
  std::call_once(once, register_lowerings);
}

c10::DeviceIndex& current_index() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

Device::Device(c10::DeviceIndex index, std::shared_ptr<runtime::Engine> engine, int place)
    : index_(index), place_(place), executor_(std::move(engine), place) {}

Device* Device::find(c10::DeviceIndex index) {
  if (index < 0) index = current_index();
  return index < kMostDevices ? table().devices[index].load() : nullptr;
}

Device& Device::at(c10::DeviceIndex index) {
  if (index < 0) index = current_index();
  if (Device* device = find(index)) return *device;
  if (index != 0 && index == settings().local_rank) return at(0);
  TORCH_CHECK(index == 0, "There is no device xla:", static_cast<int>(index),
              ". Each replica has one device, which instep.device() returns.");
  const runtime::Platform platform = chosen_platform();
  const std::scoped_lock lock(table().mutex);
  if (!table().devices[0]) {
    table().devices[0] =
        new Device(0,
                   platform.spmd_devices > 0 ? std::make_shared<runtime::SpmdEngine>(platform)
                                             : std::make_shared<runtime::PluginEngine>(platform, 1),
                   0);
  }
  return *table().devices[0];
}

void Device::adopt(std::shared_ptr<runtime::Engine> engine) {
  const std::scoped_lock lock(table().mutex);
  TORCH_CHECK(!table().devices[0], "The xla device has started, so it cannot change its engine.");
  table().devices[0] = new Device(0, std::move(engine), 0);
}

std::vector<Device*> Device::all() {
  std::vector<Device*> started;
  for (Device* device : table().devices) {
    if (device) started.push_back(device);
  }
  return started;
}

std::vector<Device*> Device::team(int size) { return team(size, chosen_platform()); }

std::vector<Device*> Device::team(int size, const runtime::Platform& platform) {
  const std::scoped_lock lock(table().mutex);
  std::vector<Device*>& team = table().teams[{platform.plugin_path, size}];
  if (!team.empty()) return team;
  TORCH_CHECK_VALUE(size <= kMostDevices - table().next_index, "This process has room for ",
                    kMostDevices - table().next_index, " more xla devices, not ", size,
                    ". Use fewer replicas, or processes instead of threads.");
  const auto engine = std::make_shared<runtime::PluginEngine>(platform, size);
  for (int place = 0; place < size; ++place) {
    const auto index = static_cast<c10::DeviceIndex>(table().next_index++);
    table().devices[index] = team.emplace_back(new Device(index, engine, place));
  }
  return team;
}

target::Target Device::target() const {
  target::Target own = executor_.engine().target();
  own.has_kernels &= settings().use_cpu_kernels;
  own.narrowed_to = settings().narrowed_to;
  return own;
}

hlo::Precision Device::precision() const {
  // Numbers that have been narrowed lose nothing in an accelerator's fastest product.
  if (!executor_.engine().target().has_precisions || settings().narrowed_to == hlo::DType::kBF16)
    return hlo::Precision::kDefault;
  // The setting's own getter throws once a script has used the newer ones, for each backend.
  const auto allows = [](at::Float32Backend backend, at::Float32Precision precision) {
    return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL) == precision;
  };
  if (allows(at::Float32Backend::MKLDNN, at::Float32Precision::BF16))
    return hlo::Precision::kDefault;
  return allows(at::Float32Backend::CUDA, at::Float32Precision::TF32) ? hlo::Precision::kHigh
                                                                      : hlo::Precision::kHighest;
}

const runtime::PluginEngine* Device::plugin_engine() const {
  return dynamic_cast<const runtime::PluginEngine*>(&executor_.engine());
}

pjrt::MemoryUsage Device::memory() const {
  if (const auto* engine = plugin_engine(); engine && !engine->target().has_host_memory) {
    return engine->client().memory(engine->device(place_));
  }
  const pjrt::PagePool::Usage heap = pjrt::plugin_heap().usage();
  return {.in_use = static_cast<int64_t>(heap.in_use), .peak = static_cast<int64_t>(heap.peak)};
}

bool Device::count_fallback(const std::string& op) {
  const Line line = host().user_line();
  executor_.advisor().excuse_reads(line);
  // Each count is of one op at one line.
  const std::string prefix = op + " at ";
  const std::scoped_lock lock(mutex_);
  const auto next = fallbacks_.lower_bound(prefix);
  const bool is_first = next == fallbacks_.end() || !next->first.starts_with(prefix);
  ++fallbacks_[prefix + *line];
  return is_first;
}

std::map<std::string, int64_t> Device::fallbacks() {
  const std::scoped_lock lock(mutex_);
  return fallbacks_;
}

}  // namespace instep::device
