#include "instep/pjrt/client.h"

#include <numeric>

namespace instep::pjrt {
namespace {

void await(const Plugin& plugin, PJRT_Event* event) {
  if (!event) return;
  const auto owned = own(plugin, event);
  INSTEP_PJRT(plugin, Event_Await, .event = event);
}

std::vector<PJRT_NamedValue> named_values(const ClientOptions& options) {
  std::vector<PJRT_NamedValue> values;
  for (const auto& [name, option] : options) {
    PJRT_NamedValue value{
        .struct_size = PJRT_NamedValue_STRUCT_SIZE, .name = name.data(), .name_size = name.size()};
    if (const auto* words = std::get_if<std::string>(&option)) {
      value.type = PJRT_NamedValue_kString;
      value.string_value = words->data();
      value.value_size = words->size();
    } else {
      value.type = PJRT_NamedValue_kInt64;
      value.int64_value = std::get<int64_t>(option);
      value.value_size = 1;
    }
    values.push_back(value);
  }
  return values;
}

}  // namespace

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
      temporary_bytes_(
          INSTEP_PJRT(plugin, Executable_GetCompiledMemoryStats, .executable = program_.get())
              .temp_size_in_bytes) {}

std::vector<Buffer> Executable::run(PJRT_Device* device,
                                    std::span<PJRT_Buffer* const> arguments) const {
  // One launch id for all, so that the collectives of different programs can meet.
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE, .launch_id = 1};
  std::vector<PJRT_Buffer*> raw_outputs(output_count_ + 1);  // PJRT wants a list even for none.
  PJRT_Buffer* const* argument_list = arguments.data();
  PJRT_Buffer** output_list = raw_outputs.data();
  PJRT_Event* done = nullptr;
  INSTEP_PJRT(plugin(), LoadedExecutable_Execute, .executable = loaded_.get(), .options = &options,
              .argument_lists = &argument_list, .num_devices = 1, .num_args = arguments.size(),
              .output_lists = &output_list, .device_complete_events = &done,
              .execute_device = device);
  std::vector<Buffer> outputs;
  outputs.reserve(output_count_);
  for (size_t i = 0; i < output_count_; ++i) outputs.emplace_back(plugin(), raw_outputs[i]);
  await(plugin(), done);
  return outputs;
}

std::string Executable::serialize() const {
  const auto result = INSTEP_PJRT(plugin(), Executable_Serialize, .executable = program_.get());
  std::string bytes(result.serialized_bytes, result.serialized_bytes_size);
  result.serialized_executable_deleter(result.serialized_executable);
  return bytes;
}

Client::Client(const Plugin& plugin, const ClientOptions& options) {
  const std::vector<PJRT_NamedValue> values = named_values(options);
  client_ = own(plugin, INSTEP_PJRT(plugin, Client_Create, .create_options = values.data(),
                                    .num_options = values.size())
                            .client);
  const auto name = INSTEP_PJRT(plugin, Client_PlatformName, .client = client_.get());
  platform_.assign(name.platform_name, name.platform_name_size);
  const auto found = INSTEP_PJRT(plugin, Client_AddressableDevices, .client = client_.get());
  devices_ = {found.addressable_devices, found.num_addressable_devices};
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

Executable Client::compile(std::string stablehlo, const CompileOptions& options) const {
  constexpr std::string_view kFormat = "mlir";
  const PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE,
                             .code = stablehlo.data(),
                             .code_size = stablehlo.size(),
                             .format = kFormat.data(),
                             .format_size = kFormat.size()};
  const std::string proto = options.serialize();
  return {plugin(),
          INSTEP_PJRT(plugin(), Client_Compile, .client = client_.get(), .program = &program,
                      .compile_options = proto.data(), .compile_options_size = proto.size())
              .executable};
}

Executable Client::deserialize(std::string_view bytes) const {
  return {plugin(), INSTEP_PJRT(plugin(), Executable_DeserializeAndLoad, .client = client_.get(),
                                .serialized_executable = bytes.data(),
                                .serialized_executable_size = bytes.size())
                        .loaded_executable};
}

}  // namespace instep::pjrt
