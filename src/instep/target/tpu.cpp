#include <cstdlib>

#include "instep/base/text.h"
#include "instep/target/accelerator.h"

namespace instep::target {
namespace {

std::string describe_chips_and_flags(const pjrt::Client& client) {
  const char* const flags = std::getenv("LIBTPU_INIT_ARGS");
  return text(describe_chips(client), " ", flags ? flags : "");
}

}  // namespace

const Target& tpu() {
  static constexpr Target kTarget = [] {
    Target target = kAccelerator;
    target.describe_hardware = describe_chips_and_flags;
    return target;
  }();
  return kTarget;
}

}  // namespace instep::target
