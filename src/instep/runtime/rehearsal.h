#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "instep/runtime/host_data.h"

namespace instep::runtime {

// An engine that computes nothing, and notes what an accelerator would have been asked to do.
//
// What the host has lately uploaded reads as itself, as does what HostData makes of that. Any other
// array reads as a placeholder that lets a training loop go on: zero if it comes from a test for
// trouble, such as isnan, else one.
class Rehearsal final : public Engine {
 public:
  struct Record {
    std::shared_ptr<const graph::Program> program;
    int64_t runs = 0;
    // The most that was alive on the device beside its inputs, as it started.
    int64_t other_bytes = 0;
  };

  Rehearsal(const target::Target& target, Platform cpu)
      : Engine(target), cpu_(cpu), host_data_(std::move(cpu)) {}

  // Goes on in SPMD mode. The CPU plugin then says how Shardy divides each program.
  void play_spmd(int devices);

  // This process's, or null.
  static std::shared_ptr<Rehearsal>& current();

  HostData& host_data() { return host_data_; }
  // The distinct programs, in the order of their first runs.
  std::vector<Record> programs();
  // How often each line has read a placeholder.
  std::map<std::string, int64_t> placeholder_reads();

  // So that the count of live bytes does not depend on timing.
  uint64_t steps_in_flight() const override { return 1; }
  std::shared_ptr<graph::Outcome> upload(int place, const hlo::Type& type,
                                         const void* data) override;
  void read(const graph::Value& value, size_t offset, std::span<std::byte> destination) override;
  void copy(int place, const hlo::Type& type, const graph::Outcome& from,
            graph::Outcome& to) override;
  Run run(int place, const graph::Step& step) override;
  void divide(graph::Outcome& upload, const hlo::Type& type,
              const hlo::Sharding* sharding) override;
  std::shared_ptr<graph::Outcome> upload_parts(const hlo::Type& type, const hlo::Sharding* sharding,
                                               std::span<const void* const> parts) override;

 private:
  using Bytes = HostData::Bytes;

  struct Array {
    std::weak_ptr<graph::Outcome> owner;
    int64_t bytes = 0;
    bool is_zero = false;
    std::weak_ptr<const Bytes> data;
  };

  std::optional<pjrt::Executable> compile(const graph::Program& /*program*/) override { return {}; }
  Array array_of(const graph::Outcome& outcome) const;
  // It stays until newer data takes its room.
  std::weak_ptr<const Bytes> keep(HostData::Array data);

  Platform cpu_;
  HostData host_data_;
  std::mutex notes_mutex_;
  std::unordered_map<const graph::Outcome*, Array> arrays_;
  std::deque<std::shared_ptr<const Bytes>> kept_;
  size_t kept_bytes_ = 0;
  std::vector<Record> programs_;
  std::unordered_map<Key, size_t, KeyHash> program_numbers_;
  std::map<std::string, int64_t> placeholder_reads_;
};

}  // namespace instep::runtime
