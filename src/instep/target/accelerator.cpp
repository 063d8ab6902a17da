#include <cstdlib>

#include "instep/base/text.h"
#include "instep/target/target.h"

namespace instep::target {
namespace {

pjrt::CompileOptions accelerator_options(std::string_view platform, bool is_joint, int replicas) {
  pjrt::CompileOptions options = exact_options(platform, is_joint ? replicas : 1);
  options.is_portable = !is_joint;
  // It would wait for every process to compile too, and one may run alone or load from disk.
  if (platform == "cuda" || platform == "rocm") options.flags["xla_gpu_shard_autotuning"] = false;
  return options;
}

// A TPU's collectives are compiled for where its chips lie.
std::string describe_chips(const pjrt::Client& client) {
  const char* const flags = std::getenv("LIBTPU_INIT_ARGS");
  return text(client.platform(), " ", client.platform_version(), " ", flags ? flags : "", " ",
              join(client.all_devices(), " ", [&](PJRT_Device* device) {
                const pjrt::DeviceDescription about = client.describe(device);
                return about.kind + about.summary;
              }));
}

}  // namespace

const Target& accelerator() {
  // Lockstep makes only programs with collectives alike. A replica that reads a value between two
  // ops of the update would still round differently without seals, on any compiler that fuses.
  static constexpr Target kTarget{.seals_results = true,
                                  .compile_options = accelerator_options,
                                  .describe_hardware = describe_chips};
  return kTarget;
}

}  // namespace instep::target
