#include "instep/target/target.h"

#include <filesystem>

namespace instep::target {

const Target& of_plugin(const std::string& path) {
  return std::filesystem::path(path).filename() == "xla_cpu_pjrt.so" ? cpu() : accelerator();
}

pjrt::CompileOptions exact_options(std::string_view platform, int replicas) {
  pjrt::CompileOptions options{.replicas = replicas};
  // A bf16 result must be rounded where eager PyTorch rounds it.
  options.flags["xla_allow_excess_precision"] = false;
  // maximum and minimum must return NaN for NaN. Any other plugin may use the CPU's compiler.
  if (platform != "tpu" && platform != "cuda") options.flags["xla_cpu_enable_fast_min_max"] = false;
  return options;
}

}  // namespace instep::target
