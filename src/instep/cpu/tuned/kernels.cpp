#include "instep/cpu/tuned/kernels.h"

#include <stdexcept>

#include "instep/base/processor.h"

namespace instep::cpu::tuned {

const Kernels& kernels() {
#ifdef __x86_64__
  return tuned_instruction_set() == InstructionSet::kAvx512 ? avx512::kernels() : avx2::kernels();
#else
  throw std::logic_error("There are no tuned kernels for this processor.");
#endif
}

}  // namespace instep::cpu::tuned
