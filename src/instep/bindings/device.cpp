#include "instep/device/device.h"

#include "instep/advice/advisor.h"
#include "instep/bindings/bindings.h"
#include "instep/device/autocast.h"
#include "instep/device/checksum.h"
#include "instep/device/fused.h"
#include "instep/device/generator.h"
#include "instep/device/storage.h"
#include "instep/lower/dtype.h"
#include "instep/pjrt/plugin_heap.h"

namespace instep::bindings {
namespace {

namespace py = pybind11;
using device::Device;

std::map<std::string, int64_t> fallbacks_by_op(Device& device) {
  std::map<std::string, int64_t> counts;
  for (const auto& [op_at_line, count] : device.fallbacks()) {
    counts[op_at_line.substr(0, op_at_line.find(' '))] += count;
  }
  return counts;
}

py::dict metrics() {
  Device& device = Device::current();
  const runtime::Metrics& counts = device.executor().metrics();
  const auto seconds = [](const runtime::Counter& nanoseconds) {
    return static_cast<double>(nanoseconds) * 1e-9;
  };
  const pjrt::MemoryUsage memory = device.memory();
  using namespace py::literals;
  return py::dict(
      "compilations"_a = counts.compilations.load(), "executions"_a = counts.executions.load(),
      "executables"_a = counts.executables.load(),
      "interpretations"_a = counts.interpretations.load(), "fallbacks"_a = fallbacks_by_op(device),
      "recorded_ops"_a = counts.recorded_ops.load(), "lowerings"_a = counts.lowerings.load(),
      "collectives"_a = counts.collectives.load(), "replays"_a = counts.replays.load(),
      "trace_seconds"_a = seconds(counts.trace_nanoseconds),
      "wait_seconds"_a = seconds(counts.wait_nanoseconds),
      "collective_seconds"_a = seconds(counts.collective_nanoseconds),
      "donated_bytes"_a = counts.donated_bytes.load(),
      "compile_seconds"_a = seconds(counts.compile_nanoseconds),
      "execute_seconds"_a = seconds(counts.execute_nanoseconds), "memory_bytes"_a = memory.in_use,
      "peak_memory_bytes"_a = memory.peak);
}

py::list compilation_causes() {
  py::list causes;
  for (const auto& cause : Device::current().executor().advisor().causes()) {
    causes.append(py::make_tuple(cause.count, *cause.line, cause.description));
  }
  return causes;
}

}  // namespace

void bind_device(py::module_& module) {
  bind_blocks(module);
  bind_platforms(module);
  module.def("explain_all_programs", advice::Advisor::explain_all_programs);
  module.def("is_started", [] { return !forked() && !Device::all().empty(); });
  module.def("current_index", [] { return static_cast<int>(device::current_index()); });
  module.def("set_current_index", [](c10::DeviceIndex index) { device::current_index() = index; });
  module.def("sync", unlocked([](bool wait) {
               runtime::Executor& executor = Device::current().executor();
               executor.sync();
               if (wait) executor.wait();
             }));
  module.def("wait", unlocked([] { Device::current().executor().wait(); }));
  module.def("expect_new_state", unlocked([] {
               Device& device = Device::current();
               const auto recording = device.executor().record();
               device.new_state_step = recording.step_count();
             }));
  module.def("backward_step", unlocked([] {
               Device& device = Device::current();
               const auto recording = device.executor().record();
               return device.backward_step;
             }));
  module.def("set_local_rank", [](int rank) { device::settings().local_rank = rank; });
  module.def("resize_storage", unlocked([](const at::Tensor& x, int64_t bytes) {
               device::resize(x.storage(), bytes);
             }));
  module.def("last_writes", unlocked([](const std::vector<at::Tensor>& tensors) {
               std::vector<uint64_t> writes(tensors.size());
               std::ranges::transform(tensors, writes.begin(), device::last_write);
               return writes;
             }));
  module.def("checksum", unlocked(device::checksum));
  module.def("metrics", torch::wrap_pybind_function(metrics));
  module.def("compilation_causes", torch::wrap_pybind_function(compilation_causes));
  module.def("fallback_lines",
             torch::wrap_pybind_function([] { return Device::current().fallbacks(); }));
  module.def("reset_peak_memory", [] { pjrt::plugin_heap().reset_peak(); });
  module.def("empty_cache", [] { pjrt::plugin_heap().drop_spare_blocks(); });
  module.def("default_generator",
             [](c10::DeviceIndex index) { return device::default_generator(index); });
  module.def("is_replicated", unlocked([](const at::Tensor& x) {
               return x.is_xla() && device::storage_of(x).is_replicated.load();
             }));
  module.def("set_random_stream",
             [](uint64_t stream) { return device::set_random_stream(-1, stream); });
  module.def("set_cpu_kernels",
             [](bool on) { return device::settings().use_cpu_kernels.exchange(on); });
  module.def("narrow_floats_to",
             [](at::ScalarType dtype) { device::settings().narrowed_to = lower::dtype_of(dtype); });
  module.def("suit_fused_adam", device::suit_fused_adam);
  module.def("autocast_as_torch_xla", device::autocast_as_torch_xla);
  module.def("keep_exact", [](const at::Tensor& x) { device::storage_of(x).is_exact = true; });
  py::enum_<runtime::Compiling>(module, "Compiling")
      .value("WHEN_IT_PAYS", runtime::Compiling::kWhenItPays)
      .value("ALWAYS", runtime::Compiling::kAlways)
      .value("NEVER", runtime::Compiling::kNever);
  module.def("set_compiling",
             [](runtime::Compiling mode) { return runtime::compiling().exchange(mode); });
  module.def("set_host_bytes",
             [](int64_t bytes) { return device::settings().host_bytes.exchange(bytes); });
}

}  // namespace instep::bindings
