#include "instep/graph/plugin_engine.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "instep/base/cores.h"
#include "instep/base/memory.h"
#include "instep/graph/emitters.h"
#include "instep/pjrt/plugin_heap.h"

namespace instep::graph {
namespace {

PJRT_Buffer_Type buffer_type(hlo::DType dtype) {
  static constexpr std::array kTypes{
      PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_S8,  PJRT_Buffer_Type_S16,  PJRT_Buffer_Type_S32,
      PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_U8,  PJRT_Buffer_Type_U16,  PJRT_Buffer_Type_U32,
      PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_F16, PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,
      PJRT_Buffer_Type_F64};
  return kTypes.at(static_cast<size_t>(dtype));
}

// The CPU plugin compiles for this processor's features, and splits loops among its cores.
std::string describe_processor() {
  std::ifstream info("/proc/cpuinfo");
  std::string description;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    for (const char* field : {"model name", "flags", "Features"}) {
      if (line.starts_with(field)) description += line;
    }
  }
  return description + text(core_count());
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// A TPU's collectives are compiled for where its chips lie.
std::string describe_accelerators(const pjrt::Client& client) {
  return text(client.platform(), " ", client.platform_version(), " ", variable("LIBTPU_INIT_ARGS"),
              " ", join(client.all_devices(), " ", [&](PJRT_Device* device) {
                const pjrt::DeviceDescription about = client.describe(device);
                return about.kind + about.summary;
              }));
}

std::string describe_compiler(const pjrt::Plugin& plugin) {
  std::error_code ignored;
  return text(plugin.version().minor_version, " ",
              std::filesystem::file_size(plugin.path(), ignored), " ", variable("XLA_FLAGS"));
}

pjrt::CompileOptions options_on(const Devices& devices, bool is_cpu, bool is_joint) {
  // Another plugin for processors is treated as an accelerator's is.
  const std::string& name = devices.client->platform();
  pjrt::CompileOptions options = pjrt::compile_options(
      is_cpu || name != "cpu" ? name : "", is_joint, static_cast<int>(devices.ids.size()));
  if (is_joint) options.devices = devices.ids;
  // A portable program is compiled for the host's first GPU, which may be another process's.
  if (options.is_portable && devices.own.size() == 1) {
    options.is_portable = false;
    options.devices = {devices.client->describe(devices.own[0]).id};
  }
  return options;
}

// Such as gradients, which are dropped while their step is still running.
void free_unwanted_outputs(const Step& step) {
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    if (step.outputs[i].use_count() > 1 || step.program->outputs[i].donor >= 0) continue;
    pjrt::Buffer& buffer = step.outputs[i]->buffer;
    const pjrt::ReleaseWatch block(buffer.bytes());
    buffer = {};
    block.wait();
  }
}

}  // namespace

PluginEngine::PluginEngine(const Platform& platform, int places)
    : is_cpu_(platform.is_cpu()),
      devices_(open_devices(platform, places)),
      alone_(options_on(devices_, is_cpu_, /*is_joint=*/false)),
      joint_(options_on(devices_, is_cpu_, /*is_joint=*/true)),
      copier_(client(), alone_),
      disk_(DiskCache::default_folder()),
      compiler_(describe_compiler(client().plugin())),
      hardware_(is_cpu_ ? describe_processor() : describe_accelerators(client())) {}

pjrt::Buffer PluginEngine::buffer_of(int place, const hlo::Type& type, const void* data) const {
  return client().upload(device(place), buffer_type(type.dtype), type.shape, data);
}

std::shared_ptr<Outcome> PluginEngine::upload(int place, const hlo::Type& type, const void* data) {
  auto outcome = std::make_shared<Outcome>();
  outcome->buffer = buffer_of(place, type, data);
  return outcome;
}

void PluginEngine::read(const Value& value, size_t offset, std::span<std::byte> destination) {
  const pjrt::Buffer& buffer = value.outcome->buffer;
  if (is_cpu_) return buffer.read_raw(offset, destination);
  copier_.read(value.type, buffer, offset, destination);
}

void PluginEngine::copy(int place, const hlo::Type& type, const Outcome& from, Outcome& to) {
  if (!is_cpu_) {
    to.buffer = copier_.duplicate(type, from.buffer);
    return;
  }
  std::vector<std::byte> bytes(type.bytes());
  from.buffer.read(bytes);
  to.buffer = buffer_of(place, type, bytes.data());
}

std::optional<Engine::Shortage> PluginEngine::shortage_for(int place, const Step& step) const {
  const int64_t needed = step.program->new_output_bytes +
                         static_cast<int64_t>(step.compiled->executable().temporary_bytes());
  if (needed < kLargeStepBytes) return std::nullopt;
  int64_t available = needed;
  if (is_cpu_) {
    available = available_memory() + static_cast<int64_t>(pjrt::plugin_heap().usage().spare);
  } else if (const pjrt::MemoryUsage memory = client().memory(device(place)); memory.limit > 0) {
    available = memory.limit - memory.in_use;
  }
  if (needed <= available) return std::nullopt;
  return Shortage{.needed = needed, .available = available};
}

std::vector<int64_t> PluginEngine::run(int place, const Step& step) {
  const Program& program = *step.program;
  std::vector<PJRT_Buffer*> arguments;
  for (const auto& input : step.inputs) arguments.push_back(input->buffer.get());
  std::array<pjrt::Buffer, kNumberDTypes.size()> numbers;
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (step.numbers[i].empty()) continue;
    numbers[i] =
        buffer_of(place, {kNumberDTypes[i], {program.number_counts[i]}}, step.numbers[i].data());
    arguments.push_back(numbers[i].get());
  }
  const pjrt::Executable& executable = step.compiled->executable();
  const pjrt::ReleaseWatch temporaries(is_cpu_ ? executable.temporary_bytes() : 0);
  std::vector<pjrt::Buffer> results = executable.run(device(place), arguments);
  temporaries.wait();
  for (size_t i = 0; i < step.outputs.size(); ++i) step.outputs[i]->buffer = std::move(results[i]);
  if (is_cpu_) free_unwanted_outputs(step);
  std::vector<int64_t> verdicts(program.check_count);
  if (verdicts.empty()) return verdicts;
  const auto bytes = std::as_writable_bytes(std::span(verdicts));
  if (is_cpu_) {
    std::memcpy(bytes.data(), results.back().address(), bytes.size());  // A read wakes two threads.
  } else {
    results.back().read(bytes);
  }
  return verdicts;
}

std::optional<pjrt::Executable> PluginEngine::compile(const Program& program) {
  const std::string module = program.print();
  pjrt::CompileOptions options = program.is_joint ? joint_ : alone_;
  if (is_cpu_) options.flags["xla_cpu_use_fusion_emitters"] = suits_newer_emitters(program);
  const std::string toolchain = text(compiler_, " ", options.serialize(), " ", hardware_, "\n");
  if (!disk_.enabled()) return client().compile(module, options);
  std::optional<pjrt::Executable> executable;
  disk_.visit(
      toolchain + module,
      [&](std::string_view stored) {
        try {
          // The stored options name the GPU of the process that compiled it.
          executable = client().deserialize(stored, is_cpu_ ? nullptr : &options);
          return true;
        } catch (const pjrt::Error&) {
          return false;
        }
      },
      [&] {
        executable = client().compile(module, options);
        try {
          return executable->serialize();
        } catch (const pjrt::Error&) {
          return std::string();  // Some programs do not serialize; they still run.
        }
      });
  return executable ? *std::move(executable) : client().compile(module, options);
}

}  // namespace instep::graph
