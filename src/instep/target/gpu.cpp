#include "instep/target/accelerator.h"

namespace instep::target {
namespace {

pjrt::CompileOptions gpu_options(bool is_joint, int replicas) {
  pjrt::CompileOptions options = accelerator_options(is_joint, replicas);
  // It would wait for every process to compile too, and one may run alone or load from disk.
  options.flags["xla_gpu_shard_autotuning"] = false;
  return options;
}

}  // namespace

const Target& gpu() {
  static constexpr Target kTarget = [] {
    Target target = kAccelerator;
    target.compile_options = gpu_options;
    return target;
  }();
  return kTarget;
}

}  // namespace instep::target
