#include "instep/target/accelerator.h"

#include "instep/base/text.h"

namespace instep::target {

pjrt::CompileOptions accelerator_options(bool is_joint, int replicas) {
  pjrt::CompileOptions options = exact_options(is_joint ? replicas : 1);
  options.is_portable = !is_joint;
  return options;
}

// Collectives are compiled for where the chips lie.
std::string describe_chips(const pjrt::Client& client) {
  return text(client.platform(), " ", client.platform_version(), " ",
              join(client.all_devices(), " ", [&](PJRT_Device* device) {
                const pjrt::DeviceDescription about = client.describe(device);
                return about.kind + about.summary;
              }));
}

const Target& unknown_accelerator() {
  static constexpr Target kTarget = [] {
    Target target = kAccelerator;
    target.compile_options = [](bool is_joint, int replicas) {
      pjrt::CompileOptions options = accelerator_options(is_joint, replicas);
      keep_cpu_compiler_exact(options);  // It may be built on that one.
      return options;
    };
    return target;
  }();
  return kTarget;
}

}  // namespace instep::target
