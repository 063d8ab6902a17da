#include "instep/runtime/spmd_engine.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "instep/interpreter/threads.h"
#include "instep/runtime/parts.h"

namespace instep::runtime {

SpmdEngine::SpmdEngine(const Platform& platform)
    : PluginEngine(platform, platform.spmd_devices),
      first_device_(int64_t{platform.ordinal} * platform.spmd_devices) {
  if (target().has_kernels) interpreter::Threads::sharers() = places();
  const int count = platform.size * places();
  if (!platform.cpu_plugin_path.empty())
    on_cpu_ =
        std::make_unique<PluginEngine>(Platform{.plugin_path = platform.cpu_plugin_path}, count);
  partition_among(count, platform.size,
                  std::bind_front(&PluginEngine::propagate, on_cpu_ ? on_cpu_.get() : this));
}

hlo::Shape SpmdEngine::tile_at(int place, const hlo::Sharding& sharding, int64_t rank) const {
  return sharding.tile_of(first_device_ + place, rank);
}

std::shared_ptr<graph::Outcome> SpmdEngine::upload(int /*place*/, const hlo::Type& type,
                                                   const void* data) {
  const auto* bytes = static_cast<const std::byte*>(data);
  auto outcome = std::make_shared<graph::Outcome>();
  outcome->on_host = std::make_shared<const std::vector<std::byte>>(bytes, bytes + type.bytes());
  return outcome;
}

std::vector<pjrt::Buffer> SpmdEngine::parts_of(std::span<const std::byte> whole,
                                               const hlo::Type& type,
                                               const hlo::Sharding& sharding) const {
  const hlo::Type part = sharding.part(type);
  std::vector<pjrt::Buffer> parts;
  std::vector<std::byte> own;
  for (int place = 0; place < places(); ++place) {
    if (!sharding.is_whole()) {
      own.assign(part.bytes(), std::byte{0});
      for_each_stretch(
          type, part, tile_at(place, sharding, type.rank()), 0, whole.size(),
          [&](Stretch each) { std::memcpy(&own[each.in_part], &whole[each.in_whole], each.size); });
    }
    parts.push_back(buffer_of(place, part, sharding.is_whole() ? whole.data() : own.data()));
  }
  return parts;
}

void SpmdEngine::divide(graph::Outcome& upload, const hlo::Type& type,
                        const hlo::Sharding* sharding) {
  const auto whole = upload.on_host.load();
  if (whole) upload.parts = parts_of(*whole, type, *sharding);
  upload.sharding = sharding;
  if (!whole) return;  // Its step failed before it was partitioned.
  if (target().hosts > 1) {
    upload.origin = std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(whole->data()), whole->size()});
  }
  upload.on_host.store(nullptr);
}

std::shared_ptr<graph::Outcome> SpmdEngine::upload_parts(const hlo::Type& type,
                                                         const hlo::Sharding* sharding,
                                                         std::span<const void* const> parts) {
  auto outcome = std::make_shared<graph::Outcome>();
  outcome->sharding = sharding;
  for (int place = 0; place < places(); ++place)
    outcome->parts.push_back(buffer_of(place, sharding->part(type), parts[place]));
  return outcome;
}

void SpmdEngine::read(const graph::Value& value, size_t offset, std::span<std::byte> destination) {
  const graph::Outcome& outcome = *value.outcome;
  if (const auto whole = outcome.on_host.load()) {
    std::ranges::copy(std::span(*whole).subspan(offset, destination.size()), destination.begin());
    return;
  }
  read_parts(value.type, outcome, offset, destination);
}

void SpmdEngine::read_parts(const hlo::Type& type, const graph::Outcome& outcome, size_t offset,
                            std::span<std::byte> destination) {
  if (outcome.sharding->is_whole()) return read_buffer(type, outcome.parts[0], offset, destination);
  const hlo::Type part = outcome.sharding->part(type);
  std::set<hlo::Shape> seen;
  std::vector<std::byte> own;
  for (int place = 0; place < places(); ++place) {
    const hlo::Shape tile = tile_at(place, *outcome.sharding, part.rank());
    if (!seen.insert(tile).second) continue;
    const auto walk = [&](const std::function<void(Stretch)>& visit) {
      for_each_stretch(type, part, tile, offset, offset + destination.size(), visit);
    };
    auto begin = static_cast<size_t>(part.bytes());
    size_t end = 0;
    walk([&](Stretch each) {
      begin = std::min(begin, each.in_part);
      end = each.in_part + each.size;
    });
    if (end == 0) continue;
    own.resize(end - begin);
    read_buffer(part, outcome.parts[place], begin, own);
    walk([&](Stretch each) {
      std::memcpy(&destination[each.in_whole - offset], &own[each.in_part - begin], each.size);
    });
  }
}

void SpmdEngine::read_part(const graph::Value& value, int place, std::span<std::byte> destination) {
  if (value.outcome->on_host.load()) return read(value, 0, destination);
  const hlo::Sharding& sharding = *value.outcome->sharding;
  read_buffer(sharding.part(sharding.held(value.type)), value.outcome->parts[place], 0,
              destination);
}

void SpmdEngine::copy(int /*place*/, const hlo::Type& type, const graph::Outcome& from,
                      graph::Outcome& to) {
  const hlo::Sharding& held = *from.sharding;
  if (to.sharding == &held) {
    for (int place = 0; place < places(); ++place)
      to.parts.push_back(duplicate(place, held.part(held.held(type)), from.parts[place]));
    return;
  }
  // Later steps count on the sharding that `to` was given.
  if (held.is_manual() || to.sharding->is_manual() || (target().hosts > 1 && !held.is_whole())) {
    return to.fail(std::make_exception_ptr(
        std::runtime_error("This tensor was lost, as the step that would have divided it anew ran "
                           "out of memory. Load a checkpoint.")));
  }
  std::vector<std::byte> whole(type.bytes());
  read_parts(type, from, 0, whole);
  to.parts = parts_of(whole, type, *to.sharding);
}

hlo::Shape SpmdEngine::devices_of(const graph::Program& program) const {
  return program.is_divided() ? program.devices
                              : hlo::dim_range(first_device_, first_device_ + places());
}

pjrt::CompileOptions SpmdEngine::options_for(const graph::Program& program) const {
  return target().partitioner_options(hlo::pick(devices().ids, devices_of(program)));
}

PluginEngine::Launch SpmdEngine::launch(int /*place*/, const graph::Step& step) {
  Launch launched{.check_count = step.program->check_count};
  // In the order of their partitions.
  std::vector<int> own;
  for (const int64_t device : devices_of(*step.program)) {
    const auto place = static_cast<int>(device - first_device_);
    if (place >= 0 && place < places()) own.push_back(place);
  }
  std::vector<std::vector<PJRT_Buffer*>> arguments;
  for (const int place : own) {
    std::vector<PJRT_Buffer*>& list = arguments.emplace_back();
    for (const auto& input : step.inputs) list.push_back(input->parts[place].get());
    add_numbers(place, step, launched, list);
  }
  launched.runs = step.compiled->executable().launch_on_all(arguments);
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    std::vector<pjrt::Buffer>& parts = step.outputs[i]->parts;
    parts.resize(own.size());
    for (size_t k = 0; k < own.size(); ++k) parts[own[k]] = std::move(launched.runs[k].outputs[i]);
  }
  return launched;
}

}  // namespace instep::runtime
