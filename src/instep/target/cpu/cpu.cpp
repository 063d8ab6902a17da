#include <algorithm>
#include <fstream>

#include "instep/base/cores.h"
#include "instep/target/cpu/barriers.h"
#include "instep/target/cpu/bursts.h"
#include "instep/target/cpu/emitters.h"
#include "instep/target/cpu/head.h"
#include "instep/target/target.h"

namespace instep::target {
namespace {

pjrt::CompileOptions cpu_options(bool is_joint, int replicas) {
  pjrt::CompileOptions options = exact_options(is_joint ? replicas : 1);
  keep_cpu_compiler_exact(options);
  auto& flags = options.flags;
  // Devices are partitions, since only among those can the all_to_all of different programs meet.
  if (!is_joint) options.partitions = replicas;
  // Each program is already one device's share. And barriers must last until XLA fuses ops and
  // inserts copies.
  flags["xla_disable_hlo_passes"] = std::string("spmd-partitioner,cse_barrier_expander");
  // Each part costs time, and pays only if it has a core.
  flags["xla_cpu_parallel_codegen_split_count"] = std::min<int64_t>(core_count(), 32);
  // This order keeps far more temporaries alive at once.
  flags["xla_cpu_enable_concurrency_optimized_scheduler"] = false;
  return options;
}

// The CPU plugin compiles for this processor's features, and splits loops among its cores.
std::string describe_processor(const pjrt::Client& /*client*/) {
  std::ifstream info("/proc/cpuinfo");
  std::string description;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    for (const char* field : {"model name", "flags", "Features"}) {
      if (line.starts_with(field)) description += line;
    }
  }
  return description + text(core_count());
}

void choose_emitters(const graph::Program& program, pjrt::CompileOptions& options) {
  options.flags["xla_cpu_use_fusion_emitters"] = suits_newer_emitters(program);
}

void steer_cpu_partitioner(pjrt::CompileOptions& options) {
  // Where each core has a device, splitting loops among the cores only wakes threads.
  const bool splits_loops = options.partitions < core_count();
  options.flags["xla_disable_hlo_passes"] =
      text("cse_barrier_expander", splits_loops ? "" : ",cpu-parallel-task-assigner");
}

}  // namespace

const Target& cpu() {
  static constexpr Target kTarget{.has_kernels = true,
                                  .calls_transport = true,
                                  .has_host_memory = true,
                                  .stores_device = false,
                                  .has_precisions = false,
                                  .has_long_products = true,
                                  .seals_results = true,
                                  .seals_joint_programs = true,
                                  .widens_reductions = true,
                                  // Beyond this, its compile time grows faster than the program.
                                  .most_calls = 10'000,
                                  .compile_options = cpu_options,
                                  .describe_hardware = describe_processor,
                                  .fuse = fuse_heads,
                                  .place_barriers = place_barriers,
                                  .tune = choose_emitters,
                                  .steer_partitioner = steer_cpu_partitioner,
                                  .suits_bursts = suits_bursts};
  return kTarget;
}

}  // namespace instep::target
