#pragma once

#include <array>
#include <cstdint>

// Philox 4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
namespace instep::philox {

inline constexpr uint32_t kRounds = 10;
inline constexpr std::array<uint32_t, 2> kMultipliers{0xD2511F53, 0xCD9E8D57};
inline constexpr std::array<uint32_t, 2> kKeySteps{0x9E3779B9, 0xBB67AE85};

}  // namespace instep::philox
