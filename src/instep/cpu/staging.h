#pragma once

#include "instep/base/elements.h"
#include "instep/cpu/tuned/scratch.h"

namespace instep::cpu {

// Room to have a stretch of an array as floats. Float32 stays where it is.
class Stage {
 public:
  Stage(Elements array, int64_t most) : array_(array), memory_(array.is_narrow() ? most : 0) {}

  const float* read(int64_t first, int64_t count) const {
    return (array_ + first).read(count, memory_.data());
  }
  // `make` fills in the floats that it is given.
  template <class Make>
  void write(int64_t first, int64_t count, Make make) const {
    float* const floats = (array_ + first).staged_in(memory_.data());
    make(floats);
    (array_ + first).write(floats, count);
  }

 private:
  Elements array_;
  tuned::Scratch memory_;
};

}  // namespace instep::cpu
