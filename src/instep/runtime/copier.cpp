#include "instep/runtime/copier.h"

#include <algorithm>
#include <array>
#include <bit>

#include "instep/hlo/movement.h"
#include "instep/hlo/syntax.h"

namespace instep::runtime {
namespace {

// Reading this much more than was asked takes less time than compiling.
constexpr size_t kHarmlessBytes = size_t{1} << 20U;

void read_from_whole(const pjrt::Buffer& buffer, size_t bytes, size_t offset,
                     std::span<std::byte> destination) {
  if (destination.size() == bytes) return buffer.read(destination);
  std::vector<std::byte> whole(bytes);
  buffer.read(whole);
  std::ranges::copy(std::span(whole).subspan(offset, destination.size()), destination.begin());
}

}  // namespace

const pjrt::Executable& Copier::compiled(const std::string& definition) {
  const std::scoped_lock lock(mutex_);
  auto found = executables_.find(definition);
  if (found == executables_.end()) {
    found =
        executables_.emplace(definition, client_.compile("func.func @main" + definition, options_))
            .first;
  }
  return found->second;
}

pjrt::Buffer Copier::duplicate(const hlo::Type& type, const pjrt::Buffer& buffer) {
  hlo::Builder builder;
  const hlo::Function identity = builder.finish({builder.parameter(type)});
  return std::move(
      compiled(definition_of(identity)).run(buffer.device(), std::array{buffer.get()})[0]);
}

void Copier::read(const hlo::Type& type, const pjrt::Buffer& buffer, size_t offset,
                  std::span<std::byte> destination) {
  const size_t bytes = type.bytes();
  const size_t width = byte_size(type.dtype);
  // A power of two, so that few programs serve all reads.
  const size_t window = std::max(kHarmlessBytes, std::bit_ceil(destination.size() + width));
  if (bytes <= 2 * window) return read_from_whole(buffer, bytes, offset, destination);

  const auto start = static_cast<int64_t>(std::min(offset, bytes - window) / width);
  hlo::Builder builder;
  const hlo::Value array = builder.parameter(type);
  const hlo::Value from = builder.parameter({.dtype = hlo::DType::kI64});
  const hlo::Function cut = builder.finish(
      {dynamic_slice(flatten(array), {from}, {static_cast<int64_t>(window / width)})});
  PJRT_Device* const device = buffer.device();
  const pjrt::Buffer place = client_.upload(device, PJRT_Buffer_Type_S64, {}, &start);
  const auto part = compiled(definition_of(cut)).run(device, std::array{buffer.get(), place.get()});
  read_from_whole(part[0], window, offset - start * width, destination);
}

}  // namespace instep::runtime
