#include "instep/runtime/engine.h"

#include <algorithm>
#include <malloc.h>
#include <unordered_set>

namespace instep::runtime {
namespace {

constexpr size_t kMostPrograms = 512;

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

}  // namespace instep::runtime
