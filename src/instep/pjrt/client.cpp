#include "instep/pjrt/client.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>

#include "instep/pjrt/key_value_store.h"

namespace instep::pjrt {
namespace {

void await(const Plugin& plugin, PJRT_Event* event) {
  if (!event) return;
  const auto owned = own(plugin, event);
  INSTEP_PJRT(plugin, Event_Await, .event = event);
}

size_t temporary_bytes_of(const Plugin& plugin, PJRT_Executable* program) {
  try {
    return INSTEP_PJRT(plugin, Executable_GetCompiledMemoryStats, .executable = program)
        .temp_size_in_bytes;
  } catch (const Error&) {
    return 0;
  }
}

struct Named {
  PJRT_NamedValue operator()(bool value) const {
    return {.type = PJRT_NamedValue_kBool, .bool_value = value, .value_size = 1};
  }
  PJRT_NamedValue operator()(int64_t value) const {
    return {.type = PJRT_NamedValue_kInt64, .int64_value = value, .value_size = 1};
  }
  PJRT_NamedValue operator()(float value) const {
    return {.type = PJRT_NamedValue_kFloat, .float_value = value, .value_size = 1};
  }
  PJRT_NamedValue operator()(const std::string& value) const {
    return {
        .type = PJRT_NamedValue_kString, .string_value = value.data(), .value_size = value.size()};
  }
  PJRT_NamedValue operator()(const std::vector<int64_t>& value) const {
    return {.type = PJRT_NamedValue_kInt64List,
            .int64_array_value = value.data(),
            .value_size = value.size()};
  }
};

}  // namespace

std::vector<PJRT_NamedValue> named_values(const ClientOptions& options) {
  std::vector<PJRT_NamedValue> values;
  for (const auto& [name, option] : options) {
    PJRT_NamedValue& value = values.emplace_back(std::visit(Named{}, option));
    value.struct_size = PJRT_NamedValue_STRUCT_SIZE;
    value.name = name.data();
    value.name_size = name.size();
  }
  return values;
}

PJRT_Program mlir_program(std::string& stablehlo) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = stablehlo.data(),
          .code_size = stablehlo.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

PJRT_Device* Buffer::device() const {
  return INSTEP_PJRT(plugin(), Buffer_Device, .buffer = get()).device;
}

size_t Buffer::bytes() const {
  return INSTEP_PJRT(plugin(), Buffer_OnDeviceSizeInBytes, .buffer = get()).on_device_size_in_bytes;
}

const void* Buffer::address() const {
  return INSTEP_PJRT(plugin(), Buffer_OpaqueDeviceMemoryDataPointer, .buffer = get())
      .device_memory_ptr;
}

void Buffer::read(std::span<std::byte> destination) const {
  if (destination.empty()) return;
  std::vector<int64_t> minor_to_major(
      INSTEP_PJRT(plugin(), Buffer_Dimensions, .buffer = get()).num_dims);
  std::iota(minor_to_major.rbegin(), minor_to_major.rend(), 0);
  PJRT_Buffer_MemoryLayout row_major{
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major.data(),
                .minor_to_major_size = minor_to_major.size()},
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  await(plugin(),
        INSTEP_PJRT(plugin(), Buffer_ToHostBuffer, .src = get(), .host_layout = &row_major,
                    .dst = destination.data(), .dst_size = destination.size())
            .event);
}

void Buffer::read_raw(size_t offset, std::span<std::byte> destination) const {
  if (destination.empty()) return;
  await(plugin(), INSTEP_PJRT(plugin(), Buffer_CopyRawToHost, .buffer = get(),
                              .dst = destination.data(), .offset = static_cast<int64_t>(offset),
                              .transfer_size = static_cast<int64_t>(destination.size()))
                      .event);
}

Executable::Executable(const Plugin& plugin, PJRT_LoadedExecutable* loaded)
    : loaded_(own(plugin, loaded)),
      program_(own(plugin,
                   INSTEP_PJRT(plugin, LoadedExecutable_GetExecutable, .loaded_executable = loaded)
                       .executable)),
      output_count_(
          INSTEP_PJRT(plugin, Executable_NumOutputs, .executable = program_.get()).num_outputs),
      temporary_bytes_(temporary_bytes_of(plugin, program_.get())) {}

void Executable::Run::wait() {
  if (done) INSTEP_PJRT(*plugin, Event_Await, .event = done.get());
}

std::vector<Buffer> Executable::run(PJRT_Device* device,
                                    std::span<PJRT_Buffer* const> arguments) const {
  Run launched = launch(device, arguments);
  launched.wait();
  return std::move(launched.outputs);
}

Executable::Run Executable::launch(PJRT_Device* device,
                                   std::span<PJRT_Buffer* const> arguments) const {
  return std::move(execute(device, std::array{arguments.data()}, arguments.size())[0]);
}

std::vector<Executable::Run> Executable::launch_on_all(
    std::span<const std::vector<PJRT_Buffer*>> arguments) const {
  std::vector<PJRT_Buffer* const*> lists;
  for (const auto& own : arguments) lists.push_back(own.data());
  return execute(nullptr, lists, arguments[0].size());
}

std::vector<Executable::Run> Executable::execute(PJRT_Device* device,
                                                 std::span<PJRT_Buffer* const* const> arguments,
                                                 size_t count) const {
  // One launch id for all, so that the replicas' collectives meet, even across programs.
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE, .launch_id = 1};
  // PJRT wants a list even for none.
  std::vector<PJRT_Buffer*> outputs(arguments.size() * output_count_ + 1);
  std::vector<PJRT_Buffer**> output_lists;
  for (size_t i = 0; i < arguments.size(); ++i) output_lists.push_back(&outputs[i * output_count_]);
  std::vector<PJRT_Event*> done(arguments.size());
  INSTEP_PJRT(plugin(), LoadedExecutable_Execute, .executable = loaded_.get(), .options = &options,
              .argument_lists = arguments.data(), .num_devices = arguments.size(),
              .num_args = count, .output_lists = output_lists.data(),
              .device_complete_events = done.data(), .execute_device = device);
  std::vector<Run> runs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    Run& run = runs.emplace_back(Run{.plugin = &plugin(), .done = own(plugin(), done[i])});
    run.outputs.reserve(output_count_);
    for (size_t k = 0; k < output_count_; ++k)
      run.outputs.emplace_back(plugin(), output_lists[i][k]);
  }
  return runs;
}

std::string Executable::serialize() const {
  const auto result = INSTEP_PJRT(plugin(), Executable_Serialize, .executable = program_.get());
  std::string bytes(result.serialized_bytes, result.serialized_bytes_size);
  result.serialized_executable_deleter(result.serialized_executable);
  return bytes;
}

Client::Client(const Plugin& plugin, const ClientOptions& options,
               std::shared_ptr<KeyValueStore> store)
    : store_(std::move(store)) {
  const std::vector<PJRT_NamedValue> values = named_values(options);
  PJRT_Client_Create_Args args{.create_options = values.data(), .num_options = values.size()};
  if (store_) store_->lend_to(args);
  client_ = own(plugin, INSTEP_PJRT(plugin, Client_Create, args).client);
  const auto name = INSTEP_PJRT(plugin, Client_PlatformName, .client = client_.get());
  platform_.assign(name.platform_name, name.platform_name_size);
  const auto found = INSTEP_PJRT(plugin, Client_AddressableDevices, .client = client_.get());
  devices_ = {found.addressable_devices, found.num_addressable_devices};
}

std::string Client::platform_version() const {
  const auto found = INSTEP_PJRT(plugin(), Client_PlatformVersion, .client = client_.get());
  return {found.platform_version, found.platform_version_size};
}

std::span<PJRT_Device* const> Client::all_devices() const {
  const auto found = INSTEP_PJRT(plugin(), Client_Devices, .client = client_.get());
  return {found.devices, found.num_devices};
}

const PJRT_NamedValue* find_attribute(const Plugin& plugin, PJRT_DeviceDescription* device,
                                      std::string_view name) {
  const auto all = INSTEP_PJRT(plugin, DeviceDescription_Attributes, .device_description = device);
  const std::span values(all.attributes, all.num_attributes);
  const auto found = std::ranges::find(values, name, [](const PJRT_NamedValue& value) {
    return std::string_view(value.name, value.name_size);
  });
  return found == values.end() ? nullptr : &*found;
}

DeviceDescription Client::describe(PJRT_Device* device) const {
  auto* const about =
      INSTEP_PJRT(plugin(), Device_GetDescription, .device = device).device_description;
  const auto kind = INSTEP_PJRT(plugin(), DeviceDescription_Kind, .device_description = about);
  const auto summary =
      INSTEP_PJRT(plugin(), DeviceDescription_ToString, .device_description = about);
  // Such as "9.0". AMD's start with letters.
  int capability = 0;
  const PJRT_NamedValue* words = find_attribute(plugin(), about, "compute_capability");
  if (words && words->type == PJRT_NamedValue_kString)
    std::from_chars(words->string_value, words->string_value + words->value_size, capability);
  return {.id = INSTEP_PJRT(plugin(), DeviceDescription_Id, .device_description = about).id,
          .kind = {kind.device_kind, kind.device_kind_size},
          .summary = {summary.to_string, summary.to_string_size},
          .capability = capability};
}

MemoryUsage Client::memory(PJRT_Device* device) const {
  try {
    const auto counts = INSTEP_PJRT(plugin(), Device_MemoryStats, .device = device);
    return {.in_use = counts.bytes_in_use,
            .peak = counts.peak_bytes_in_use_is_set ? counts.peak_bytes_in_use : 0,
            .limit = counts.bytes_limit_is_set ? counts.bytes_limit : 0};
  } catch (const Error&) {
    return {};
  }
}

Buffer Client::upload(PJRT_Device* device, PJRT_Buffer_Type type, std::span<const int64_t> shape,
                      const void* data) const {
  const auto result = INSTEP_PJRT(
      plugin(), Client_BufferFromHostBuffer, .client = client_.get(), .data = data, .type = type,
      .dims = shape.data(), .num_dims = shape.size(),
      .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall, .device = device);
  Buffer buffer(plugin(), result.buffer);
  await(plugin(), result.done_with_host_buffer);
  return buffer;
}

Buffer Client::allocate(PJRT_Device* device, PJRT_Buffer_Type type,
                        std::span<const int64_t> shape) const {
  return {plugin(), INSTEP_PJRT(plugin(), Client_CreateUninitializedBuffer, .client = client_.get(),
                                .shape_dims = shape.data(), .shape_num_dims = shape.size(),
                                .shape_element_type = type, .device = device)
                        .buffer};
}

Executable Client::compile(std::string stablehlo, const CompileOptions& options) const {
  const PJRT_Program program = mlir_program(stablehlo);
  const std::string proto = options.serialize();
  return {plugin(),
          INSTEP_PJRT(plugin(), Client_Compile, .client = client_.get(), .program = &program,
                      .compile_options = proto.data(), .compile_options_size = proto.size())
              .executable};
}

Executable Client::deserialize(std::string_view bytes, const CompileOptions* options) const {
  const std::string proto = options ? options->serialize() : "";
  return {
      plugin(),
      INSTEP_PJRT(plugin(), Executable_DeserializeAndLoad, .client = client_.get(),
                  .serialized_executable = bytes.data(), .serialized_executable_size = bytes.size(),
                  .overridden_serialized_compile_options = options ? proto.data() : nullptr,
                  .overridden_serialized_compile_options_size = proto.size())
          .loaded_executable};
}

}  // namespace instep::pjrt
