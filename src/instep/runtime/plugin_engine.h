#pragma once

#include "instep/runtime/copier.h"
#include "instep/runtime/disk_cache.h"
#include "instep/runtime/engine.h"
#include "instep/runtime/platform.h"

namespace instep::runtime {

// An engine on a PJRT client. A place is one of the client's own devices.
class PluginEngine : public Engine {
 public:
  PluginEngine(const Platform& platform, int places);

  std::shared_ptr<graph::Outcome> upload(int place, const hlo::Type& type,
                                         const void* data) override;
  void read(const graph::Value& value, size_t offset, std::span<std::byte> destination) override;
  void copy(int place, const hlo::Type& type, const graph::Outcome& from,
            graph::Outcome& to) override;
  std::optional<Shortage> shortage_for(int place, const graph::Step& step) const override;
  Run run(int place, const graph::Step& step) override;

  // As a graph::Oracle, for all of its devices.
  std::vector<pjrt::OptimizedProgram::Tiles> propagate(const std::string& module);

  const pjrt::Client& client() const { return *devices_.client; }
  PJRT_Device* device(int place) const { return devices_.own[place]; }

 protected:
  struct Launch {
    std::vector<pjrt::Buffer> numbers;
    // For each device.
    std::vector<pjrt::Executable::Run> runs;
    size_t check_count = 0;
  };

  const Devices& devices() const { return devices_; }
  pjrt::Buffer buffer_of(int place, const hlo::Type& type, const void* data) const;
  void read_buffer(const hlo::Type& type, const pjrt::Buffer& buffer, size_t offset,
                   std::span<std::byte> destination);
  pjrt::Buffer duplicate(int place, const hlo::Type& type, const pjrt::Buffer& buffer);
  // Uploads a step's numbers, which follow its inputs among the arguments.
  void add_numbers(int place, const graph::Step& step, Launch& launched,
                   std::vector<PJRT_Buffer*>& arguments) const;

 private:
  explicit PluginEngine(Devices devices);

  virtual pjrt::CompileOptions options_for(const graph::Program& program) const;
  // Fills in the step's outputs.
  virtual Launch launch(int place, const graph::Step& step);
  std::optional<pjrt::Executable> compile(const graph::Program& program) override;
  // Loads it from disk if it is there.
  pjrt::Executable compile_module(const std::string& module, const pjrt::CompileOptions& options);
  std::vector<int64_t> run_on_host(int place, const graph::Step& step);
  std::vector<int64_t> run_pieces_on_host(int place, const graph::Step& step);
  Run start_on_accelerator(int place, const graph::Step& step);
  // Waits for it.
  std::vector<int64_t> verdicts_of(Launch launched) const;

  Devices devices_;
  Copier copier_;
  DiskCache disk_;
  // All besides the program and its options that decides what the compiler makes.
  std::string compiler_;
  std::string hardware_;
};

}  // namespace instep::runtime
