#pragma once

#include <cstdint>

#include "instep/base/elements.h"

namespace instep {

enum class InstructionSet : uint8_t { kNone, kAvx2, kAvx512 };

// The build of cpu/simd that suits this processor, if any. PyTorch's ATEN_CPU_CAPABILITY limits it,
// as it limits PyTorch's own kernels.
InstructionSet tuned_instruction_set();
inline bool has_tuned_kernels() { return tuned_instruction_set() != InstructionSet::kNone; }

// Whether that build multiplies such numbers two at a time, and not widened. That is known to pay
// only on AMD's processors.
bool multiplies_pairs(Format format);

// Whether it multiplies such matrices faster than libtorch does. It does not compete with MKL on
// Intel's processors, nor with oneDNN where that has instructions that it lacks, such as AMX.
// INSTEP_TUNED_KERNELS, as 1 or 0, gives the answer, so that any processor can test both ways.
bool leads_in_products(Format format);

// Likewise for attention and convolution. On AMD, libtorch's are slower in 16 bits than ours, even
// where ours only widen.
inline bool leads_in_layers(Format format) {
  return leads_in_products(format) || leads_in_products(Format::kFloat);
}

// Whether that build takes a product of these sizes. On Intel it takes those as long as a
// vocabulary, since only its own keep their bits when they are made in parts.
bool takes_product(Format format, int64_t height, int64_t depth, int64_t width);

// It sums a product's terms in blocks of at most this many.
inline int64_t most_block_depth(Format format) { return multiplies_pairs(format) ? 512 : 256; }

}  // namespace instep
