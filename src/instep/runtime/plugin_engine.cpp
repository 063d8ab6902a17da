#include "instep/runtime/plugin_engine.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "instep/base/memory.h"
#include "instep/graph/checks.h"
#include "instep/pjrt/plugin_heap.h"

namespace instep::runtime {
namespace {

PJRT_Buffer_Type buffer_type(hlo::DType dtype) {
  static constexpr std::array kTypes{
      PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_S8,  PJRT_Buffer_Type_S16,  PJRT_Buffer_Type_S32,
      PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_U8,  PJRT_Buffer_Type_U16,  PJRT_Buffer_Type_U32,
      PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_F16, PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,
      PJRT_Buffer_Type_F64};
  return kTypes.at(static_cast<size_t>(dtype));
}

std::string describe_compiler(const pjrt::Plugin& plugin) {
  const char* const flags = std::getenv("XLA_FLAGS");
  std::error_code ignored;
  return text(plugin.version().minor_version, " ",
              std::filesystem::file_size(plugin.path(), ignored), " ", flags ? flags : "");
}

pjrt::CompileOptions options_on(const Devices& devices, std::span<const int64_t> party) {
  // A client of the CPU knows no other process's device.
  std::vector<int64_t> ids = devices.ids;
  if (!party.empty() && ids.size() > 1) ids = hlo::pick(ids, {party.begin(), party.end()});
  pjrt::CompileOptions options =
      devices.target.compile_options(!party.empty(), static_cast<int>(ids.size()));
  if (!party.empty()) options.devices = std::move(ids);
  // A portable program is compiled for the host's first GPU, which may be another process's.
  if (options.is_portable && devices.own.size() == 1) {
    options.is_portable = false;
    options.devices = {devices.client->describe(devices.own[0]).id};
  }
  return options;
}

// Such as gradients, which are dropped while their step is still running.
void free_unwanted_outputs(const graph::Step& step) {
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    if (step.outputs[i].use_count() > 1 || step.program->outputs[i].donor >= 0) continue;
    step.outputs[i]->parts.clear();
    pjrt::Buffer& buffer = step.outputs[i]->buffer;
    if (!buffer.get()) continue;
    const pjrt::ReleaseWatch block(buffer.bytes());
    buffer = {};
    block.wait();
  }
}

}  // namespace

PluginEngine::PluginEngine(const Platform& platform, int places)
    : PluginEngine(open_devices(platform, places)) {}

PluginEngine::PluginEngine(Devices devices)
    : Engine(devices.target),
      devices_(std::move(devices)),
      copier_(client(), options_on(devices_, {})),
      disk_(DiskCache::default_folder()),
      compiler_(describe_compiler(client().plugin())),
      hardware_(target().describe_hardware(client())) {}

pjrt::Buffer PluginEngine::buffer_of(int place, const hlo::Type& type, const void* data) const {
  return client().upload(device(place), buffer_type(type.dtype), type.shape, data);
}

std::shared_ptr<graph::Outcome> PluginEngine::upload(int place, const hlo::Type& type,
                                                     const void* data) {
  auto outcome = std::make_shared<graph::Outcome>();
  outcome->buffer = buffer_of(place, type, data);
  return outcome;
}

void PluginEngine::read(const graph::Value& value, size_t offset,
                        std::span<std::byte> destination) {
  read_buffer(value.type, value.outcome->buffer, offset, destination);
}

void PluginEngine::read_buffer(const hlo::Type& type, const pjrt::Buffer& buffer, size_t offset,
                               std::span<std::byte> destination) {
  if (target().has_host_memory) return buffer.read_raw(offset, destination);
  copier_.read(type, buffer, offset, destination);
}

void PluginEngine::copy(int place, const hlo::Type& type, const graph::Outcome& from,
                        graph::Outcome& to) {
  to.buffer = duplicate(place, type, from.buffer);
}

pjrt::Buffer PluginEngine::duplicate(int place, const hlo::Type& type, const pjrt::Buffer& buffer) {
  if (!target().has_host_memory) return copier_.duplicate(type, buffer);
  std::vector<std::byte> bytes(type.bytes());
  buffer.read(bytes);
  return buffer_of(place, type, bytes.data());
}

std::optional<Engine::Shortage> PluginEngine::shortage_for(int place,
                                                           const graph::Step& step) const {
  int64_t needed = step.is_interpreted
                       ? step.compiled->interpretation(*step.program)->needed_bytes()
                       : step.compiled->needed_bytes();
  if (target().has_host_memory && target().is_partitioned()) needed *= target().partitions;
  if (needed < kLargeStepBytes) return std::nullopt;
  int64_t available = needed;
  if (target().has_host_memory) {
    available = available_memory() + static_cast<int64_t>(pjrt::plugin_heap().usage().spare);
  } else if (const pjrt::MemoryUsage memory = client().memory(device(place)); memory.limit > 0) {
    available = memory.limit - memory.in_use;
  }
  if (needed <= available) return std::nullopt;
  return Shortage{.needed = needed, .available = available};
}

Engine::Run PluginEngine::run(int place, const graph::Step& step) {
  if (target().has_host_memory) return {.verdicts = run_on_host(place, step)};
  return start_on_accelerator(place, step);
}

std::vector<int64_t> PluginEngine::run_on_host(int place, const graph::Step& step) {
  if (step.is_interpreted) {
    return step.compiled->interpretation(*step.program)->run(step, [&](const hlo::Type& type) {
      return client().allocate(device(place), buffer_type(type.dtype), type.shape);
    });
  }
  const bool is_whole = step.compiled->pieces().empty();
  const pjrt::ReleaseWatch temporaries(is_whole ? step.compiled->executable().temporary_bytes()
                                                : 0);
  std::vector<int64_t> verdicts =
      is_whole ? verdicts_of(launch(place, step)) : run_pieces_on_host(place, step);
  temporaries.wait();
  free_unwanted_outputs(step);
  return verdicts;
}

// Each piece is launched while the one before runs. Only a program on the CPU can stop at a check.
Engine::Run PluginEngine::start_on_accelerator(int place, const graph::Step& step) {
  std::vector<int64_t> verdicts;
  std::shared_ptr<Launch> running;
  const auto follow_with = [&](Launch next) {
    if (running) std::ranges::copy(verdicts_of(std::move(*running)), std::back_inserter(verdicts));
    running = std::make_shared<Launch>(std::move(next));
  };
  if (step.compiled->pieces().empty()) {
    follow_with(launch(place, step));
  } else {
    std::vector<graph::Step> steps = graph::steps_of(step, step.compiled->pieces());
    for (size_t i = 0; i < steps.size(); ++i) {
      steps[i].compiled = step.compiled->of_piece(i);
      follow_with(launch(place, std::exchange(steps[i], {})));
    }
  }
  return {.wait = [this, running, verdicts](bool wants_verdicts) mutable {
    if (!wants_verdicts) running->check_count = 0;
    std::ranges::copy(verdicts_of(std::move(*running)), std::back_inserter(verdicts));
    return verdicts;
  }};
}

std::vector<int64_t> PluginEngine::run_pieces_on_host(int place, const graph::Step& step) {
  const std::vector<graph::Piece>& pieces = step.compiled->pieces();
  const pjrt::PagePool::Thrift thrift(pjrt::plugin_heap());
  std::vector<graph::Step> steps = graph::steps_of(step, pieces);
  std::vector<int64_t> verdicts(step.program->check_count, graph::Check::kPassed);
  for (size_t i = 0; i < steps.size(); ++i) {
    graph::Step piece = std::exchange(steps[i], {});
    piece.compiled = step.compiled->of_piece(i);
    const auto own = std::span(verdicts).subspan(pieces[i].first_check);
    const bool must_stop = graph::FailedCheck::first_among(verdicts) &&
                           std::ranges::any_of(piece.program->calls, &graph::Fragment::is_guarded);
    if (must_stop) break;
    try {
      std::ranges::copy(run_on_host(place, piece), own.begin());
    } catch (const pjrt::Error& error) {
      const auto failed = graph::FailedCheck::named_in(error.what());
      if (!failed) throw;
      own[failed->number] = failed->index;
      break;
    }
  }
  return verdicts;
}

void PluginEngine::add_numbers(int place, const graph::Step& step, Launch& launched,
                               std::vector<PJRT_Buffer*>& arguments) const {
  for (size_t i = 0; i < step.numbers.size(); ++i) {
    if (step.numbers[i].empty()) continue;
    const hlo::Type type{graph::kNumberDTypes[i], {step.program->number_counts[i]}};
    arguments.push_back(
        launched.numbers.emplace_back(buffer_of(place, type, step.numbers[i].data())).get());
  }
}

PluginEngine::Launch PluginEngine::launch(int place, const graph::Step& step) {
  Launch launched{.check_count = step.program->check_count};
  std::vector<PJRT_Buffer*> arguments;
  for (const auto& input : step.inputs) arguments.push_back(input->buffer.get());
  add_numbers(place, step, launched, arguments);
  launched.runs.push_back(step.compiled->executable().launch(device(place), arguments));
  for (size_t i = 0; i < step.outputs.size(); ++i)
    step.outputs[i]->buffer = std::move(launched.runs[0].outputs[i]);
  return launched;
}

std::vector<int64_t> PluginEngine::verdicts_of(Launch launched) const {
  for (pjrt::Executable::Run& run : launched.runs) run.wait();
  const std::vector<pjrt::Buffer>& results = launched.runs[0].outputs;
  std::vector<int64_t> verdicts(launched.check_count);
  if (verdicts.empty()) return verdicts;
  const auto bytes = std::as_writable_bytes(std::span(verdicts));
  if (target().has_host_memory) {
    std::memcpy(bytes.data(), results.back().address(), bytes.size());  // A read wakes two threads.
  } else {
    results.back().read(bytes);
  }
  return verdicts;
}

std::optional<pjrt::Executable> PluginEngine::compile(const graph::Program& program) {
  pjrt::plugin_heap().drop_spare_blocks();  // Or the compiler's memory would come on top of them.
  pjrt::CompileOptions options = options_for(program);
  if (target().tune) target().tune(program, options);
  return compile_module(target().print(program), options);
}

std::vector<pjrt::OptimizedProgram::Tiles> PluginEngine::propagate(const std::string& module) {
  pjrt::CompileOptions options = target().partitioner_options(devices_.ids);
  options.divides_parameters = true;
  return compile_module(module, options).optimized().parameter_tiles();
}

pjrt::CompileOptions PluginEngine::options_for(const graph::Program& program) const {
  return options_on(devices_, program.party());
}

pjrt::Executable PluginEngine::compile_module(const std::string& module,
                                              const pjrt::CompileOptions& options) {
  const std::string toolchain = text(compiler_, " ", options.serialize(), " ", hardware_, "\n");
  if (!disk_.enabled()) return client().compile(module, options);
  std::optional<pjrt::Executable> executable;
  disk_.visit(
      toolchain + module,
      [&](std::string_view stored) {
        try {
          executable = client().deserialize(stored, target().stores_device ? &options : nullptr);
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

}  // namespace instep::runtime
