// A PJRT plugin that plays an accelerator, with the CPU plugin doing the work.
//
// Like a GPU's, its clients meet through the key-value callbacks, and each process has some devices
// of the job's. Like a TPU's, it numbers them in an order of its own and has no raw reads. To run a
// program of several replicas, the processes swap their arguments and each runs all the replicas.
//
// MOCK_REAL: the CPU plugin. MOCK_NAME: the platform. MOCK_DEVICES: how many each process has.
// MOCK_LOG: a file that gets a line for each event. MOCK_FAULT: what to get wrong.

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <dlfcn.h>
#include <fstream>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <pjrt_c_api.h>

namespace {

const PJRT_Api* real = nullptr;
PJRT_Client_Create_Args created;
int64_t node = 0;
int64_t nodes = 1;
PJRT_Device* const* devices = nullptr;
int64_t own_count = 1;

#define REAL(Function, ...)                                                                      \
  [&] {                                                                                          \
    PJRT_##Function##_Args call{.struct_size = PJRT_##Function##_Args_STRUCT_SIZE, __VA_ARGS__}; \
    if (real->PJRT_##Function(&call)) std::abort();                                              \
    return call;                                                                                 \
  }()

std::string variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

bool has_fault(const char* fault) { return variable("MOCK_FAULT") == fault; }

void note(const std::string& event) {
  std::ofstream(variable("MOCK_LOG"), std::ios::app) << std::to_string(node) + " " + event + "\n";
}

// Its own errors are told from the CPU plugin's by their odd addresses.
struct OwnError {
  PJRT_Error_Code code;
  std::string words;
};

PJRT_Error* make_error(PJRT_Error_Code code, const char* words, size_t size) {
  return reinterpret_cast<PJRT_Error*>(reinterpret_cast<char*>(new OwnError{code, {words, size}}) +
                                       1);
}

PJRT_Error* refuse(const std::string& words) {
  return make_error(PJRT_Error_Code_FAILED_PRECONDITION, words.data(), words.size());
}

const OwnError* as_own(const PJRT_Error* error) {
  if (reinterpret_cast<uintptr_t>(error) % 2 == 0) return nullptr;
  return reinterpret_cast<const OwnError*>(reinterpret_cast<const char*>(error) - 1);
}

void replace_errors(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) {
    if (!as_own(args->error)) return real->PJRT_Error_Destroy(args);
    delete as_own(args->error);
  };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    if (!as_own(args->error)) return real->PJRT_Error_Message(args);
    args->message = as_own(args->error)->words.data();
    args->message_size = as_own(args->error)->words.size();
  };
  api.PJRT_Error_GetCode = [](PJRT_Error_GetCode_Args* args) -> PJRT_Error* {
    if (!as_own(args->error)) return real->PJRT_Error_GetCode(args);
    args->code = as_own(args->error)->code;
    return nullptr;
  };
}

PJRT_CallbackError callback_error = make_error;

void put(const std::string& key, const std::string& value) {
  PJRT_KeyValuePutCallback_Args args{.struct_size = PJRT_KeyValuePutCallback_Args_STRUCT_SIZE,
                                     .key = key.data(),
                                     .key_size = key.size(),
                                     .value = value.data(),
                                     .value_size = value.size(),
                                     .callback_error = &callback_error,
                                     .user_arg = created.kv_put_user_arg};
  if (created.kv_put_callback(&args)) std::abort();
}

template <class Args>
PJRT_Error* fetch(PJRT_Error* (*callback)(Args*), Args args, const std::string& key,
                  std::string& value) {
  args.struct_size = sizeof(args);
  args.key = key.data();
  args.key_size = key.size();
  args.callback_error = &callback_error;
  if (PJRT_Error* error = callback(&args)) return error;
  value.assign(args.value, args.value_size);
  args.value_deleter_callback(args.value);
  return nullptr;
}

PJRT_Error* get(const std::string& key, std::string& value, int milliseconds = 100'000) {
  return fetch(created.kv_get_callback,
               {.timeout_in_ms = milliseconds, .user_arg = created.kv_get_user_arg}, key, value);
}

PJRT_Error* try_get(const std::string& key, std::string& value) {
  return fetch(created.kv_try_get_callback, {.user_arg = created.kv_try_get_user_arg}, key, value);
}

std::string spelled(const PJRT_NamedValue& option) {
  std::ostringstream out;
  out << " " << std::string(option.name, option.name_size) << "=";
  if (option.type == PJRT_NamedValue_kString)
    out << std::string(option.string_value, option.value_size);
  if (option.type == PJRT_NamedValue_kInt64) out << option.int64_value;
  if (option.type == PJRT_NamedValue_kFloat) out << option.float_value;
  if (option.type == PJRT_NamedValue_kBool) out << std::boolalpha << option.bool_value;
  for (size_t i = 0; option.type == PJRT_NamedValue_kInt64List && i < option.value_size; ++i) {
    out << "[" << option.int64_array_value[i] << "]";
  }
  return out.str();
}

PJRT_Error* meet_peers() {
  const auto greeting = [](int64_t from) { return std::string("a\0b", 3) + std::to_string(from); };
  put("hello " + std::to_string(node), greeting(node));
  std::string value;
  for (int64_t peer = 0; peer < nodes; ++peer) {
    const std::string key = "hello " + std::to_string(peer);
    for (PJRT_Error* error : {get(key, value), try_get(key, value)}) {
      if (error) return error;
    }
    if (value != greeting(peer)) return refuse("The store changed a value.");
  }
  for (PJRT_Error* error : {try_get("absent", value), get("absent", value, 20)}) {
    note("absent " + (error ? std::to_string(as_own(error)->code) : "found"));
  }
  return nullptr;
}

PJRT_Error* create_client(PJRT_Client_Create_Args* args) {
  if (has_fault("no device")) return refuse("No device answers.");
  created = *args;
  std::string options;
  for (size_t i = 0; i < args->num_options; ++i) {
    const PJRT_NamedValue& option = args->create_options[i];
    options += spelled(option);
    if (std::string(option.name, option.name_size) == "node_id") node = option.int64_value;
    if (std::string(option.name, option.name_size) == "num_nodes") nodes = option.int64_value;
  }
  if (const std::string addresses = variable("TPU_PROCESS_ADDRESSES"); !addresses.empty()) {
    node = std::stoi(variable("CLOUD_TPU_TASK_ID"));
    nodes = std::ranges::count(addresses, ',') + 1;
  }
  note("options" + options);
  note("log level " + variable("TF_CPP_MIN_LOG_LEVEL"));
  if (PJRT_Error* error = nodes > 1 ? meet_peers() : nullptr) return error;
  own_count = std::stoi(variable("MOCK_DEVICES", "1"));
  const std::string name = "cpu_device_count";
  const PJRT_NamedValue count{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                              .name = name.data(),
                              .name_size = name.size(),
                              .type = PJRT_NamedValue_kInt64,
                              .int64_value = nodes * own_count,
                              .value_size = 1};
  args->client = created.client =
      REAL(Client_Create, .create_options = &count, .num_options = 1).client;
  devices = REAL(Client_Devices, .client = args->client).devices;
  return nullptr;
}

std::span<PJRT_Device* const> own_devices() {
  return {devices + (has_fault("one device") ? 0 : (nodes - 1 - node) * own_count),
          static_cast<size_t>(own_count)};
}

// A buffer as its type, its rank, its sizes and its bytes.
std::string encode(PJRT_Buffer* buffer) {
  const auto shape = REAL(Buffer_Dimensions, .buffer = buffer);
  std::ostringstream out;
  out << REAL(Buffer_ElementType, .buffer = buffer).type << " " << shape.num_dims << " ";
  for (size_t i = 0; i < shape.num_dims; ++i) out << shape.dims[i] << " ";
  std::string bytes(REAL(Buffer_ToHostBuffer, .src = buffer).dst_size, '\0');
  PJRT_Event* done =
      REAL(Buffer_ToHostBuffer, .src = buffer, .dst = bytes.data(), .dst_size = bytes.size()).event;
  REAL(Event_Await, .event = done);
  REAL(Event_Destroy, .event = done);
  return out.str() + bytes;
}

PJRT_Buffer* decode(const std::string& encoded, PJRT_Device* device) {
  std::istringstream in(encoded);
  int type = 0;
  size_t rank = 0;
  in >> type >> rank;
  std::vector<int64_t> shape(rank);
  for (int64_t& size : shape) in >> size;
  const auto made = REAL(
      Client_BufferFromHostBuffer, .client = created.client,
      .data = encoded.data() + in.tellg() + 1, .type = static_cast<PJRT_Buffer_Type>(type),
      .dims = shape.data(), .num_dims = rank,
      .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall, .device = device);
  REAL(Event_Destroy, .event = made.done_with_host_buffer);
  return made.buffer;
}

// A slow chip's runs end late for the thread that waits for them in the background.
PJRT_Error* await(PJRT_Event_Await_Args* args) {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  if (has_fault("slow") && std::string(name.data()) == "instep-finisher") {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    note("ended");
  }
  return real->PJRT_Event_Await(args);
}

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  if (has_fault("slow")) note("launched");
  const auto cast = REAL(LoadedExecutable_AddressableDevices, .executable = args->executable);
  const size_t replicas = cast.num_addressable_devices;
  if (nodes == 1 || replicas <= args->num_devices) return real->PJRT_LoadedExecutable_Execute(args);

  if (has_fault("lost chip") && node == 1) return refuse("The chip is lost.");
  const auto place_of = [](PJRT_Device* device) {
    return " " + std::to_string(std::find(devices, devices + nodes * own_count, device) - devices);
  };
  std::string party;
  for (size_t i = 0; i < replicas; ++i) party += place_of(cast.addressable_devices[i]);
  note("meets on" + party);
  static std::map<std::string, int> launches;
  const auto key = [&, launch = ++launches[party]](PJRT_Device* device, size_t argument) {
    return std::to_string(launch) + party + place_of(device) + " " + std::to_string(argument);
  };
  // For each of the cast, its place in this process's lists, or -1.
  std::vector<int> lists(replicas, -1);
  for (int replica = 0, next = 0; std::cmp_less(replica, replicas); ++replica) {
    PJRT_Device* device = cast.addressable_devices[replica];
    if (std::ranges::count(own_devices(), device) == 0) continue;
    lists[replica] = next++;
    for (size_t i = 0; i < args->num_args; ++i)
      put(key(device, i), encode(args->argument_lists[lists[replica]][i]));
  }
  PJRT_Executable* program =
      REAL(LoadedExecutable_GetExecutable, .loaded_executable = args->executable).executable;
  const size_t results = REAL(Executable_NumOutputs, .executable = program).num_outputs;
  REAL(Executable_Destroy, .executable = program);

  std::vector<std::vector<PJRT_Buffer*>> others;
  std::vector<PJRT_Buffer* const*> inputs(replicas);
  std::vector<PJRT_Buffer**> outputs(replicas);
  for (size_t replica = 0; replica < replicas; ++replica) {
    PJRT_Device* device = cast.addressable_devices[replica];
    if (lists[replica] >= 0) {
      inputs[replica] = args->argument_lists[lists[replica]];
      outputs[replica] = args->output_lists[lists[replica]];
      continue;
    }
    auto& buffers = others.emplace_back(args->num_args + results);
    for (size_t i = 0; i < args->num_args; ++i) {
      std::string encoded;
      if (PJRT_Error* error = get(key(device, i), encoded)) return error;
      buffers[i] = decode(encoded, device);
    }
    inputs[replica] = buffers.data();
    outputs[replica] = buffers.data() + args->num_args;
  }
  std::vector<PJRT_Event*> done(replicas);
  PJRT_LoadedExecutable_Execute_Args all = *args;
  all.argument_lists = inputs.data();
  all.num_devices = replicas;
  all.output_lists = outputs.data();
  all.device_complete_events = done.data();
  all.execute_device = nullptr;
  if (PJRT_Error* error = real->PJRT_LoadedExecutable_Execute(&all)) return error;
  for (size_t replica = 0; replica < replicas; ++replica) {
    if (lists[replica] >= 0) {
      args->device_complete_events[lists[replica]] = done[replica];
    } else {
      REAL(Event_Destroy, .event = done[replica]);
    }
  }
  for (const auto& buffers : others) {
    for (PJRT_Buffer* buffer : buffers) REAL(Buffer_Destroy, .buffer = buffer);
  }
  return nullptr;
}

PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  const std::string code(args->program->code, args->program->code_size);
  if (code.find("call_target_name = \"instep") != std::string::npos)
    return refuse("An accelerator cannot call the host.");
  std::string event = "compile";
  for (const char* word :
       {"precision HIGHEST>", "precision HIGH>", "dot_general", "replica_groups"}) {
    if (code.find(word) != std::string::npos) event += std::string(" ") + word;
  }
  note(event);
  return real->PJRT_Client_Compile(args);
}

PJRT_Error* read(PJRT_Buffer_ToHostBuffer_Args* args) {
  if (args->dst_size >= size_t{1} << 20U) note("read " + std::to_string(args->dst_size));
  return real->PJRT_Buffer_ToHostBuffer(args);
}

PJRT_Error* old_attributes(PJRT_Plugin_Attributes_Args* args) {
  static constexpr std::array<int64_t, 3> kVersion{0, 9, 0};
  const auto version = [](std::string_view name) {
    return PJRT_NamedValue{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                           .name = name.data(),
                           .name_size = name.size(),
                           .type = PJRT_NamedValue_kInt64List,
                           .int64_array_value = kVersion.data(),
                           .value_size = kVersion.size()};
  };
  static const std::array attributes{version("stablehlo_current_version"),
                                     version("stablehlo_minimum_version")};
  args->attributes = attributes.data();
  args->num_attributes = attributes.size();
  return nullptr;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" const PJRT_Api* GetPjrtApi() {
  void* library = dlopen(variable("MOCK_REAL").c_str(), RTLD_NOW | RTLD_LOCAL);
  real = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  static PJRT_Api api;
  api = *real;
  api.extension_start = nullptr;
  if (has_fault("old api")) api.pjrt_api_version.minor_version = 40;
  if (has_fault("old stablehlo")) api.PJRT_Plugin_Attributes = old_attributes;
  if (has_fault("takes sigterm")) std::signal(SIGTERM, [](int) { std::abort(); });
  replace_errors(api);
  api.PJRT_Client_Create = create_client;
  api.PJRT_Client_Compile = compile;
  api.PJRT_LoadedExecutable_Execute = execute;
  api.PJRT_Event_Await = await;
  api.PJRT_Buffer_ToHostBuffer = read;
  api.PJRT_Buffer_CopyRawToHost = nullptr;
  api.PJRT_Client_PlatformName = [](PJRT_Client_PlatformName_Args* args) -> PJRT_Error* {
    static const std::string name = variable("MOCK_NAME", "mock");
    args->platform_name = name.data();
    args->platform_name_size = name.size();
    return nullptr;
  };
  api.PJRT_Client_AddressableDevices =
      [](PJRT_Client_AddressableDevices_Args* args) -> PJRT_Error* {
    if (nodes == 1) return real->PJRT_Client_AddressableDevices(args);
    args->addressable_devices = own_devices().data();
    args->num_addressable_devices = own_devices().size();
    return nullptr;
  };
  api.PJRT_Device_MemoryStats = [](PJRT_Device_MemoryStats_Args* args) -> PJRT_Error* {
    args->bytes_in_use = 1234;
    args->bytes_limit = int64_t{16} << 30U;
    args->bytes_limit_is_set = true;
    return nullptr;
  };
  return &api;
}
