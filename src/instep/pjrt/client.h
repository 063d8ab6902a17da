#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "instep/pjrt/compile_options.h"
#include "instep/pjrt/optimized_program.h"
#include "instep/pjrt/plugin.h"

namespace instep::pjrt {

// An array on a device.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Plugin& plugin, PJRT_Buffer* buffer) : buffer_(own(plugin, buffer)) {}

  PJRT_Buffer* get() const { return buffer_.get(); }

  PJRT_Device* device() const;
  // These two describe it in the device's memory.
  size_t bytes() const;
  const void* address() const;

  // Copies the whole array to the host, in row-major order.
  void read(std::span<std::byte> destination) const;
  // Copies bytes as the device holds them, which is row-major order on the CPU alone.
  void read_raw(size_t offset, std::span<std::byte> destination) const;

 private:
  const Plugin& plugin() const { return *buffer_.get_deleter().plugin; }

  Handle<PJRT_Buffer> buffer_;
};

class Executable {
 public:
  Executable(const Plugin& plugin, PJRT_LoadedExecutable* loaded);

  // Its outputs may be given to other runs before it is done.
  struct Run {
    void wait();

    const Plugin* plugin;
    Handle<PJRT_Event> done;
    std::vector<Buffer> outputs;
  };

  // On one device. The arguments that the program donates are consumed.
  Run launch(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments) const;
  // Likewise, and waits.
  std::vector<Buffer> run(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments) const;
  // On all of this process's devices that it was compiled for, in their order there.
  std::vector<Run> launch_on_all(std::span<const std::vector<PJRT_Buffer*>> arguments) const;
  OptimizedProgram optimized() const { return {plugin(), program_.get()}; }
  std::string serialize() const;
  // The scratch memory that a run takes, or zero if the plugin does not say.
  size_t temporary_bytes() const { return temporary_bytes_; }

 private:
  const Plugin& plugin() const { return *loaded_.get_deleter().plugin; }
  // `device` is null for all.
  std::vector<Run> execute(PJRT_Device* device, std::span<PJRT_Buffer* const* const> arguments,
                           size_t count) const;

  Handle<PJRT_LoadedExecutable> loaded_;
  Handle<PJRT_Executable> program_;
  size_t output_count_;
  size_t temporary_bytes_;
};

using ClientOptions =
    std::map<std::string, std::variant<bool, int64_t, float, std::string, std::vector<int64_t>>>;

// These two refer to their argument.
std::vector<PJRT_NamedValue> named_values(const ClientOptions& options);
PJRT_Program mlir_program(std::string& stablehlo);

// Null if it has none of that name.
const PJRT_NamedValue* find_attribute(const Plugin& plugin, PJRT_DeviceDescription* device,
                                      std::string_view name);

struct DeviceDescription {
  // Unique among all the processes that the client joins.
  int64_t id;
  // Such as "TPU v5 lite".
  std::string kind;
  // In the plugin's words. A TPU's has its coordinates.
  std::string summary;
  // An NVIDIA GPU's major compute capability, or 0.
  int capability;
};

struct MemoryUsage {
  int64_t in_use = 0;
  int64_t peak = 0;
  // Zero if there is none but the host's.
  int64_t limit = 0;
};

struct KeyValueStore;

class Client {
 public:
  explicit Client(const Plugin& plugin, const ClientOptions& options = {},
                  std::shared_ptr<KeyValueStore> store = nullptr);

  const Plugin& plugin() const { return *client_.get_deleter().plugin; }
  const std::string& platform() const { return platform_; }
  std::string platform_version() const;
  // Those of this process.
  std::span<PJRT_Device* const> devices() const { return devices_; }
  // Those of all processes.
  std::span<PJRT_Device* const> all_devices() const;
  DeviceDescription describe(PJRT_Device* device) const;
  // Zeros if the plugin keeps no count.
  MemoryUsage memory(PJRT_Device* device) const;

  // Copies a row-major array; `data` is free again on return.
  Buffer upload(PJRT_Device* device, PJRT_Buffer_Type type, std::span<const int64_t> shape,
                const void* data) const;
  Buffer allocate(PJRT_Device* device, PJRT_Buffer_Type type, std::span<const int64_t> shape) const;
  Executable compile(std::string stablehlo, const CompileOptions& options) const;
  // Without options, it takes those that it was compiled with.
  Executable deserialize(std::string_view bytes, const CompileOptions* options = nullptr) const;

 private:
  std::shared_ptr<KeyValueStore> store_;  // It must outlive the client.
  Handle<PJRT_Client> client_;
  std::string platform_;
  std::span<PJRT_Device* const> devices_;
};

}  // namespace instep::pjrt
