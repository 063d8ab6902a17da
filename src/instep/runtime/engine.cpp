#include "instep/runtime/engine.h"

#include <malloc.h>
#include <unordered_set>

namespace instep::runtime {
namespace {

constexpr size_t kMostExecutables = 512;

}  // namespace

Engine::Lookup Engine::look_up(const graph::Program& program) {
  Key fingerprint = program.fingerprint();
  std::shared_ptr<Compiled> evicted;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  const auto [place, is_new] = places_.try_emplace(std::move(fingerprint));
  if (is_new) {
    auto compiled = std::make_shared<Compiled>();
    const std::unordered_set<graph::FragmentPtr> distinct(program.calls.begin(),
                                                          program.calls.end());
    compiled->fragments_.assign(distinct.begin(), distinct.end());
    place->second = recent_.emplace(recent_.begin(), &place->first, std::move(compiled));
  } else {
    recent_.splice(recent_.begin(), recent_, place->second);
  }
  if (recent_.size() > kMostExecutables) {
    evicted = std::move(recent_.back().second);
    places_.erase(places_.find(*recent_.back().first));
    recent_.pop_back();
  }
  return {.compiled = recent_.front().second, .is_new = is_new};
}

void Engine::build(Compiled& compiled, const graph::Program& program) {
  const std::scoped_lock lock(compiled.mutex_);
  if (compiled.is_built_) return;
  compiled.executable_ = compile(program);
  malloc_trim(0);  // The compiler leaves hundreds of MB of freed heap.
  compiled.is_built_ = true;
}

}  // namespace instep::runtime
