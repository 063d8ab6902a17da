#pragma once

#include "instep/runtime/plugin_engine.h"

namespace instep::runtime {

// The engine under SPMD. An array has a buffer on each of this host's devices, and a program runs
// on them all. An upload waits on the host until a mark or its first program says how to divide it.
class SpmdEngine final : public PluginEngine {
 public:
  explicit SpmdEngine(const Platform& platform);

  std::shared_ptr<graph::Outcome> upload(int place, const hlo::Type& type,
                                         const void* data) override;
  void read(const graph::Value& value, size_t offset, std::span<std::byte> destination) override;
  void copy(int place, const hlo::Type& type, const graph::Outcome& from,
            graph::Outcome& to) override;
  void divide(graph::Outcome& upload, const hlo::Type& type,
              const hlo::Sharding* sharding) override;
  std::shared_ptr<graph::Outcome> upload_parts(const hlo::Type& type, const hlo::Sharding* sharding,
                                               std::span<const void* const> parts) override;
  void read_part(const graph::Value& value, int place, std::span<std::byte> destination) override;

 private:
  pjrt::CompileOptions options_for(const graph::Program& program) const override;
  Launch launch(int place, const graph::Step& step) override;
  // The device of each partition. A program of whole arrays runs on this host's alone.
  hlo::Shape devices_of(const graph::Program& program) const;
  std::vector<pjrt::Buffer> parts_of(std::span<const std::byte> whole, const hlo::Type& type,
                                     const hlo::Sharding& sharding) const;
  void read_parts(const hlo::Type& type, const graph::Outcome& outcome, size_t offset,
                  std::span<std::byte> destination);
  int places() const { return static_cast<int>(devices().own.size()); }
  hlo::Shape tile_at(int place, const hlo::Sharding& sharding, int64_t rank) const;

  // The number of this host's first device.
  int64_t first_device_;
  std::unique_ptr<PluginEngine> on_cpu_;
};

}  // namespace instep::runtime
