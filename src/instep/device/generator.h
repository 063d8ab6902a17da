#pragma once

#include <optional>

#include <ATen/core/Generator.h>

namespace instep::device {

// A generator is a seed and a count of the ops that have drawn from it, so its state lives on the
// host and saving it costs no read. A negative index means the current device.
at::Generator make_generator(c10::DeviceIndex index, uint64_t seed);
// Starts from the CPU generator's seed, so that a torch.manual_seed before the import counts.
const at::Generator& default_generator(c10::DeviceIndex index);

// Gives the default generator of one device numbers unlike those of devices on other streams, even
// under the same seed. Returns the stream that it was on; all start on 0.
uint64_t set_random_stream(c10::DeviceIndex index, uint64_t stream);

// The key and the first counter of one op's random bits.
struct Draw {
  uint64_t key = 0;
  uint64_t counter = 0;
};

// With `is_common`, it draws from stream 0, whichever the generator is on.
Draw draw(const std::optional<at::Generator>& generator, c10::DeviceIndex index,
          bool is_common = false);

}  // namespace instep::device
