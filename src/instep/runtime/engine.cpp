#include "instep/runtime/engine.h"

#include <algorithm>
#include <malloc.h>
#include <unordered_set>
#include <utility>

namespace instep::runtime {
namespace {

constexpr size_t kMostPrograms = 512;

uint64_t origin_of(const graph::Step& step) {
  Key hashes;
  for (const auto& input : step.inputs) hashes.push_back(static_cast<int64_t>(input->origin));
  for (const std::vector<std::byte>& numbers : step.numbers) {
    hashes.push_back(static_cast<int64_t>(
        stable_hash({reinterpret_cast<const char*>(numbers.data()), numbers.size()})));
  }
  return KeyHash()(hashes);
}

}  // namespace

Engine::Lookup Engine::look_up(const graph::Program& program) {
  Key fingerprint = program.fingerprint();
  std::shared_ptr<Compiled> evicted;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  const auto [place, is_new] = places_.try_emplace(std::move(fingerprint));
  if (is_new) {
    auto compiled = std::make_shared<Compiled>(program.digest());
    const std::unordered_set<graph::FragmentPtr> distinct(program.calls.begin(),
                                                          program.calls.end());
    compiled->fragments_.assign(distinct.begin(), distinct.end());
    place->second = recent_.emplace(recent_.begin(), &place->first, std::move(compiled));
  } else {
    recent_.splice(recent_.begin(), recent_, place->second);
  }
  if (recent_.size() > kMostPrograms) {
    // A long `generate` must not push out the executables of training.
    const auto older_half = std::next(recent_.rbegin(), kMostPrograms / 2);
    auto oldest = std::find_if(recent_.rbegin(), older_half,
                               [](const auto& each) { return !each.second->is_built(); });
    if (oldest == older_half) oldest = recent_.rbegin();
    evicted = std::move(oldest->second);
    places_.erase(places_.find(*oldest->first));
    recent_.erase(std::next(oldest).base());
  }
  return {.compiled = recent_.front().second, .is_new = is_new};
}

int64_t Engine::build(Compiled& compiled, const graph::Program& program) {
  const std::scoped_lock lock(compiled.build_mutex_);
  if (compiled.is_built_) return 0;
  const std::vector<size_t> cuts = target_.cuts(program);
  int64_t made = 0;
  if (cuts.empty()) {
    compiled.executable_ = compile(program);
    malloc_trim(0);  // The compiler leaves hundreds of MB of freed heap.
    const size_t temporaries = compiled.executable_ ? compiled.executable_->temporary_bytes() : 0;
    compiled.needed_bytes_ = program.new_output_bytes + static_cast<int64_t>(temporaries);
    ++made;
  } else {
    compiled.pieces_ = graph::split(program, cuts);
    compiled.of_pieces_.clear();
    for (int64_t held = 0; const graph::Piece& piece : compiled.pieces_) {
      Compiled& part = *compiled.of_pieces_.emplace_back(look_up(*piece.program).compiled);
      made += build(part, *piece.program);
      compiled.needed_bytes_ = std::max(compiled.needed_bytes_, held + part.needed_bytes_);
      held += piece.program->new_output_bytes - piece.freed_bytes;
    }
  }
  compiled.is_built_ = true;
  return made;
}

void Engine::partition_among(int devices, int hosts, graph::Oracle oracle) {
  target_ = target_.partitioned_among(devices, hosts);
  partitioner_ = std::make_unique<Partitioner>(devices, hosts, std::move(oracle));
}

void Engine::partition(graph::Step& step) {
  hlo::Shardings given;
  for (const auto& input : step.inputs) given.push_back(input->sharding);
  const auto program = partitioner_->partition(step.program, given);
  for (size_t i = 0; i < given.size(); ++i) {
    if (!given[i]) divide(*step.inputs[i], step.program->inputs[i], program->shardings[i]);
  }
  if (target_.hosts > 1) step.origin = origin_of(step);
  // The hosts compare the origin of a joint step, so its results need none.
  const bool is_own = target_.hosts > 1 && !program->is_joint;
  const uint64_t origin = is_own ? step.origin ^ program->digest() : 0;
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    step.outputs[i]->sharding = program->shardings[program->outputs[i].array];
    step.outputs[i]->origin = origin;
  }
  step.recorded = std::exchange(step.program, program);
}

std::vector<Partitioner::Record> Engine::partitioned_programs() {
  return partitioner_ ? partitioner_->records() : std::vector<Partitioner::Record>();
}

std::vector<std::pair<size_t, pjrt::OptimizedProgram::Collective>> Engine::added_collectives(
    const graph::Program& program) {
  const std::shared_ptr<Compiled> compiled = look_up(program).compiled;
  std::vector<std::pair<size_t, pjrt::OptimizedProgram::Collective>> found;
  if (!compiled->is_built()) return found;
  for (const graph::Piece& piece : compiled->pieces()) {
    for (auto& [call, each] : added_collectives(*piece.program))
      found.emplace_back(
          call < piece.program->calls.size() ? piece.first_call + call : program.calls.size(),
          std::move(each));
  }
  if (!compiled->executable_) return found;
  for (auto& each : compiled->executable_->optimized().collectives())
    found.emplace_back(graph::call_at(each.origin).value_or(program.calls.size()), std::move(each));
  return found;
}

void Engine::divide(graph::Outcome& upload, const hlo::Type& /*type*/,
                    const hlo::Sharding* sharding) {
  upload.sharding = sharding;
}

std::shared_ptr<graph::Outcome> Engine::upload_parts(const hlo::Type& /*type*/,
                                                     const hlo::Sharding* /*sharding*/,
                                                     std::span<const void* const> /*parts*/) {
  throw std::logic_error("This engine holds no parts.");
}

void Engine::read_part(const graph::Value& value, int /*place*/, std::span<std::byte> destination) {
  read(value, 0, destination);
}

}  // namespace instep::runtime
