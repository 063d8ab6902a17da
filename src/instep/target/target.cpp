#include "instep/target/target.h"

#include <filesystem>

#include "instep/graph/outline.h"
#include "instep/interpreter/fragments.h"
#include "instep/target/accelerator.h"

namespace instep::target {

Target Target::for_job(int replicas, int capability) const {
  constexpr int kAmpere = 8;
  Target own = *this;
  own.seals_results &= replicas > 1;
  own.has_cudnn_attention &= capability >= kAmpere;
  return own;
}

Target Target::partitioned_among(int devices, int processes) const {
  Target own = *this;
  own.partitions = devices;
  own.hosts = processes;
  own.seals_results = seals_joint_programs;  // All devices run the same one.
  own.fuse = nullptr;
  own.suits_bursts = nullptr;
  return own;
}

pjrt::CompileOptions Target::partitioner_options(std::vector<int64_t> devices) const {
  const auto count = static_cast<int>(devices.size());
  pjrt::CompileOptions options = compile_options(/*is_joint=*/true, count);
  options.replicas = 1;
  options.partitions = count;
  options.devices = std::move(devices);
  options.uses_shardy = true;
  if (steer_partitioner) steer_partitioner(options);
  return options;
}

std::vector<size_t> Target::cuts(const graph::Program& program) const {
  if ((program.is_joint || program.is_divided()) && overlaps_collectives) return {};
  return graph::Outline(program).cuts;
}

std::string Target::print(const graph::Program& program, bool with_lines) const {
  return graph::print(program, interpreter::definition_for,
                      {.barriers = place_barriers ? place_barriers(program) : graph::Barriers{},
                       .hides_zeros = !program.is_joint || seals_joint_programs,
                       .has_lines = with_lines});
}

bool is_cpu_plugin(const std::string& path) {
  return std::filesystem::path(path).filename() == "xla_cpu_pjrt.so";
}

const Target& of_accelerator(std::string_view platform) {
  if (platform == "cuda" || platform == "rocm") return gpu();
  return platform == "tpu" ? tpu() : unknown_accelerator();
}

pjrt::CompileOptions exact_options(int replicas) {
  pjrt::CompileOptions options{.replicas = replicas};
  // A bf16 result must be rounded where eager PyTorch rounds it.
  options.flags["xla_allow_excess_precision"] = false;
  return options;
}

void keep_cpu_compiler_exact(pjrt::CompileOptions& options) {
  // maximum and minimum must return NaN for NaN.
  options.flags["xla_cpu_enable_fast_min_max"] = false;
#ifdef __x86_64__
  // With AVX-512, LLVM drops the mask of a load that feeds a multiply-add, so a pad reads far
  // outside its operand. XLA uses 256-bit vectors anyway.
  options.flags["xla_cpu_max_isa"] = std::string("AVX2");
#endif
}

}  // namespace instep::target
