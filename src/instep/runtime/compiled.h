#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "instep/graph/split.h"
#include "instep/interpreter/interpretation.h"

namespace instep::runtime {

// A program's place in the cache, filled by the first stream that needs it.
class Compiled {
 public:
  explicit Compiled(uint64_t digest) : digest_(digest) {}

  uint64_t digest() const { return digest_; }
  bool is_built() const { return is_built_; }
  // One that has been built has either pieces or an executable.
  const std::vector<graph::Piece>& pieces() const { return pieces_; }
  const std::shared_ptr<Compiled>& of_piece(size_t i) const { return of_pieces_[i]; }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): value() throws where there is none.
  const pjrt::Executable& executable() const { return executable_.value(); }
  // Beside its inputs.
  int64_t needed_bytes() const { return needed_bytes_; }

  std::shared_ptr<const interpreter::Interpretation> interpretation(const graph::Program& program) {
    const std::scoped_lock lock(notes_mutex_);
    if (!interpretation_) interpretation_ = std::make_shared<interpreter::Interpretation>(program);
    return interpretation_;
  }
  void forget_interpretation() {
    const std::scoped_lock lock(notes_mutex_);
    interpretation_ = nullptr;
  }

  // Whether its latest run was short enough for Pacer to make bursts of such steps.
  std::atomic<bool> is_brief = false;
  std::atomic<bool> has_run = false;

 private:
  friend class Engine;

  uint64_t digest_;
  // Keeps their ids from changing while this entry is known by them.
  std::vector<graph::FragmentPtr> fragments_;

  std::mutex build_mutex_;
  std::atomic<bool> is_built_ = false;
  std::optional<pjrt::Executable> executable_;
  std::vector<graph::Piece> pieces_;
  std::vector<std::shared_ptr<Compiled>> of_pieces_;
  int64_t needed_bytes_ = 0;

  std::mutex notes_mutex_;
  std::shared_ptr<const interpreter::Interpretation> interpretation_;
};

}  // namespace instep::runtime
