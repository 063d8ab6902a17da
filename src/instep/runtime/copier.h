#pragma once

#include <map>
#include <mutex>

#include "instep/hlo/type.h"
#include "instep/pjrt/client.h"

namespace instep::runtime {

// Copies an accelerator's buffers with small programs. PJRT can neither copy a buffer within its
// device, nor read a part of one that the device has tiled.
class Copier {
 public:
  // The options are those of a program that runs alone on the device of any buffer that will be
  // passed.
  Copier(const pjrt::Client& client, pjrt::CompileOptions options)
      : client_(client), options_(std::move(options)) {}

  pjrt::Buffer duplicate(const hlo::Type& type, const pjrt::Buffer& buffer);
  // Bytes [offset, offset + size) of the array, in row-major order.
  void read(const hlo::Type& type, const pjrt::Buffer& buffer, size_t offset,
            std::span<std::byte> destination);

 private:
  const pjrt::Executable& compiled(const std::string& definition);

  const pjrt::Client& client_;
  pjrt::CompileOptions options_;
  std::mutex mutex_;
  std::map<std::string, pjrt::Executable> executables_;
};

}  // namespace instep::runtime
