#pragma once

// What GPUs, TPUs and unknown plugins have in common.

#include "instep/target/target.h"

namespace instep::target {

pjrt::CompileOptions accelerator_options(bool is_joint, int replicas);
std::string describe_chips(const pjrt::Client& client);

// Lockstep makes only programs with collectives alike. A replica that reads a value between two
// ops of the update would still round differently without seals, on any compiler that fuses.
inline constexpr Target kAccelerator{.seals_results = true,
                                     .overlaps_collectives = true,
                                     .compile_options = accelerator_options,
                                     .describe_hardware = describe_chips};

const Target& unknown_accelerator();

}  // namespace instep::target
