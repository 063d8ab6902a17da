#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "instep/graph/printer.h"
#include "instep/graph/step.h"
#include "instep/pjrt/client.h"
#include "instep/pjrt/compile_options.h"

namespace instep::target {

// All that differs between platforms. No other C++ asks which one it is on. The defaults are those
// of a device that Instep reaches through PJRT alone.
struct Target {
  // Whether programs may call the kernels in cpu/, and be interpreted.
  bool has_kernels = false;
  // Whether programs may call Instep's transport. If not, the plugin joins the job's processes and
  // runs the collectives, so replicas launch in lockstep, and the host must watch for a hang.
  bool calls_transport = false;
  // Whether arrays lie in this process's heap, where the host reads them and pools their pages.
  bool has_host_memory = false;
  // Whether a stored executable names the device that it was compiled for, and must be given
  // another.
  bool stores_device = true;
  // Whether float32 products follow torch.set_float32_matmul_precision.
  bool has_precisions = true;
  // Whether its compiler multiplies matrices of 64-bit integers.
  bool has_long_products = false;
  // Whether each op's rounding is kept from merging with the next one's. See Context::seal.
  bool seals_results = false;
  // Whether that goes for a program that all replicas are known to run alike.
  bool seals_joint_programs = false;
  // Whether it computes while collectives travel, which it can only within one program.
  bool overlaps_collectives = false;
  // Whether bfloat16 travels and is summed as float32.
  bool widens_reductions = false;
  bool has_cudnn_attention = false;
  // Under SPMD, how many devices share each program, and how many processes drive them. Or zeros.
  int partitions = 0;
  int hosts = 0;
  // Where a step is cut. A 7B decoder's has 15,000, and past a cut nothing overlaps.
  size_t most_calls = 100'000;
  // What each float32 result is rounded to, which only a device's setting changes.
  hlo::DType narrowed_to = hlo::DType::kF32;

  // For one replica's program. A joint one holds collectives, and so many replicas run it together.
  pjrt::CompileOptions (*compile_options)(bool is_joint, int replicas);
  // All about the hardware that decides what the compiler makes.
  std::string (*describe_hardware)(const pjrt::Client& client);

  // These steer the compiler and the host, and may be null.
  // Puts fewer calls, which give the same bits, in place of some of a step's.
  void (*fuse)(graph::Step& step) = nullptr;
  graph::Barriers (*place_barriers)(const graph::Program& program) = nullptr;
  void (*tune)(const graph::Program& program, pjrt::CompileOptions& options) = nullptr;
  void (*steer_partitioner)(pjrt::CompileOptions& options) = nullptr;
  // Whether steps like one that took this long should be recorded in bursts.
  bool (*suits_bursts)(const graph::Program& program,
                       std::chrono::steady_clock::duration took) = nullptr;

  // Targets with the same one lower each op alike.
  int64_t lowering_key() const {
    return int64_t{has_kernels} + (2 * int64_t{has_long_products}) + (4 * int64_t{seals_results}) +
           (8 * int64_t{widens_reductions}) + (16 * int64_t{has_cudnn_attention}) +
           (32 * int64_t{is_partitioned()}) + (64 * static_cast<int64_t>(narrowed_to));
  }
  bool is_partitioned() const { return partitions > 0; }
  // Whether programs may be interpreted, and call kernels that cannot be divided.
  bool has_whole_kernels() const { return has_kernels && !is_partitioned(); }
  bool narrows() const { return narrowed_to != hlo::DType::kF32; }

  // An accelerator's, for so many replicas on chips of that CUDA compute capability, or 0.
  Target for_job(int replicas, int capability) const;
  // The same under SPMD, where XLA's partitioner divides each program among all the devices.
  Target partitioned_among(int devices, int processes) const;
  // For such a program, on the devices that have those ids.
  pjrt::CompileOptions partitioner_options(std::vector<int64_t> devices) const;
  // The calls that start a piece of its own executable.
  std::vector<size_t> cuts(const graph::Program& program) const;
  // The StableHLO that its compiler gets.
  std::string print(const graph::Program& program, bool with_lines = false) const;
};

// XLA's CPU plugin.
const Target& cpu();
const Target& gpu();
const Target& tpu();

bool is_cpu_plugin(const std::string& path);
// For any other plugin, by the name that its client gives its platform.
const Target& of_accelerator(std::string_view platform);

// The options that every target needs for eager PyTorch's numbers.
pjrt::CompileOptions exact_options(int replicas);
// And those that XLA's CPU compiler needs for them.
void keep_cpu_compiler_exact(pjrt::CompileOptions& options);

}  // namespace instep::target
