#include "instep/base/processor.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string_view>

namespace instep {
namespace {

std::optional<bool> forced_choice() {
  static const char* const variable = std::getenv("INSTEP_TUNED_KERNELS");
  return variable ? std::optional(std::string_view(variable) != "0") : std::nullopt;
}

#ifdef __x86_64__

bool has_instructions_for(Format format) {
  if (format == Format::kBFloat16) return __builtin_cpu_supports("avx512bf16");
  // Those for float16 came with AMX.
  return format == Format::kHalf && __builtin_cpu_is("intel") &&
         __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi2");
}

InstructionSet best_instruction_set() {
  const char* const variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view limit = variable ? variable : "";
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || limit == "default")
    return InstructionSet::kNone;
  // Zen 4 runs a 512-bit instruction as two halves, and gains nothing.
  const bool is_wide = __builtin_cpu_supports("avx512bw") &&
                       forced_choice().value_or(!__builtin_cpu_is("amdfam19h"));
  return is_wide && limit != "avx2" ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
}

bool is_amd() { return __builtin_cpu_is("amd") != 0; }

#else

bool has_instructions_for(Format /*format*/) { return false; }
InstructionSet best_instruction_set() { return InstructionSet::kNone; }
bool is_amd() { return false; }

#endif

}  // namespace

InstructionSet tuned_instruction_set() {
  static const InstructionSet chosen = best_instruction_set();
  return chosen;
}

bool multiplies_pairs(Format format) {
  return format == Format::kBFloat16 && tuned_instruction_set() == InstructionSet::kAvx512 &&
         has_instructions_for(format) && forced_choice().value_or(is_amd());
}

bool leads_in_products(Format format) {
  const bool has_the_best = multiplies_pairs(format) || !has_instructions_for(format);
  return has_tuned_kernels() &&
         forced_choice().value_or(format == Format::kFloat ? is_amd() : has_the_best);
}

bool takes_product(Format format, int64_t height, int64_t depth, int64_t width) {
  // Packing does not pay for a product with a vector.
  constexpr int64_t kThinnest = 8;
  constexpr int64_t kVocabulary = 30'000;
  const bool is_thin = std::min(height, width) < kThinnest;
  if (format != Format::kFloat)
    return leads_in_products(format) && !(is_thin && multiplies_pairs(format));
  return has_tuned_kernels() && !is_thin &&
         (leads_in_products(format) || std::max({height, depth, width}) >= kVocabulary);
}

}  // namespace instep
