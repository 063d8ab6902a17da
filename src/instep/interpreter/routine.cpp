#include "instep/interpreter/routine.h"

namespace instep::interpreter {

Routine::Addresses Routine::addresses_of(std::span<void* const> given, void* scratch) const {
  Addresses addresses;
  for (const auto [kind, index] : areas) {
    void* address = nullptr;
    if (kind == Place::Kind::kGiven) address = given[index];
    if (kind == Place::Kind::kScratch) address = static_cast<std::byte*>(scratch) + index;
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): no pass writes to it.
    if (kind == Place::Kind::kConstant) address = const_cast<int64_t*>(&constants[index]);
    addresses.push_back(static_cast<std::byte*>(address));
  }
  return addresses;
}

void Routine::run(std::span<void* const> given, void* scratch, const Threads& threads) const {
  Addresses addresses = addresses_of(given, scratch);
  const Frame frame{.areas = addresses, .threads = threads};
  for (const Pass& pass : passes) pass(frame);
}

}  // namespace instep::interpreter
