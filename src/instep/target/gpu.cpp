#include "instep/target/accelerator.h"

namespace instep::target {
namespace {

constexpr int64_t kMostMergedBytes = int64_t{8} << 20;

pjrt::CompileOptions gpu_options(bool is_joint, int replicas) {
  pjrt::CompileOptions options = accelerator_options(is_joint, replicas);
  // It would wait for every process to compile too, and one may run alone or load from disk.
  options.flags["xla_gpu_shard_autotuning"] = false;
  // Without it, each collective ends right after it starts.
  if (is_joint) options.flags["xla_gpu_enable_latency_hiding_scheduler"] = true;
  // By default it merges as many as fit in memory, into one that waits for the whole backward pass.
  options.flags["xla_gpu_all_reduce_combine_threshold_bytes"] = kMostMergedBytes;
  options.flags["xla_gpu_all_gather_combine_threshold_bytes"] = kMostMergedBytes;
  // It counts the results.
  options.flags["xla_gpu_reduce_scatter_combine_threshold_bytes"] = kMostMergedBytes / replicas;
  // It would look for limits of its own with a trial schedule, and that aborts on some programs.
  options.flags["xla_gpu_experimental_enable_heuristic_collective_combining"] = false;
  return options;
}

}  // namespace

const Target& gpu() {
  static constexpr Target kTarget = [] {
    Target target = kAccelerator;
    target.has_cudnn_attention = true;
    target.compile_options = gpu_options;
    return target;
  }();
  return kTarget;
}

}  // namespace instep::target
