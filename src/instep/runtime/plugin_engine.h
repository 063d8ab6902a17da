#pragma once

#include "instep/runtime/copier.h"
#include "instep/runtime/disk_cache.h"
#include "instep/runtime/engine.h"
#include "instep/runtime/platform.h"

namespace instep::runtime {

// An engine on a PJRT client. A place is one of the client's own devices.
class PluginEngine final : public Engine {
 public:
  PluginEngine(const Platform& platform, int places);

  std::shared_ptr<graph::Outcome> upload(int place, const hlo::Type& type,
                                         const void* data) override;
  void read(const graph::Value& value, size_t offset, std::span<std::byte> destination) override;
  void copy(int place, const hlo::Type& type, const graph::Outcome& from,
            graph::Outcome& to) override;
  std::optional<Shortage> shortage_for(int place, const graph::Step& step) const override;
  Run run(int place, const graph::Step& step) override;

  const pjrt::Client& client() const { return *devices_.client; }
  PJRT_Device* device(int place) const { return devices_.own[place]; }

 private:
  struct Launch {
    std::array<pjrt::Buffer, graph::kNumberDTypes.size()> numbers;
    pjrt::Executable::Run run;
    size_t check_count = 0;
  };

  explicit PluginEngine(Devices devices);

  // Loads it from disk if it is there.
  std::optional<pjrt::Executable> compile(const graph::Program& program) override;
  std::vector<int64_t> run_on_host(int place, const graph::Step& step);
  std::vector<int64_t> run_pieces_on_host(int place, const graph::Step& step);
  Run start_on_accelerator(int place, const graph::Step& step);
  // Fills in the step's outputs.
  Launch launch(int place, const graph::Step& step);
  // Waits for it.
  std::vector<int64_t> verdicts_of(Launch launched) const;
  pjrt::Buffer buffer_of(int place, const hlo::Type& type, const void* data) const;

  Devices devices_;
  Copier copier_;
  DiskCache disk_;
  // All besides the program and its options that decides what the compiler makes.
  std::string compiler_;
  std::string hardware_;
};

}  // namespace instep::runtime
