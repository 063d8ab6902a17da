#include "instep/pjrt/ffi.h"

#include <mutex>
#include <utility>
#include <vector>

#include "instep/base/text.h"

namespace instep::pjrt {
namespace {

// Version 3 of PJRT's FFI extension, whose header the plugin's wheel lacks.
struct RegisterHandlerArgs {
  size_t struct_size;
  const char* target;
  size_t target_size;
  void* handler;
  const char* platform;
  size_t platform_size;
  uint32_t traits;
};

struct FfiExtension {
  PJRT_Extension_Base base;
  void* register_type;
  void* add_user_data;
  PJRT_Error* (*register_handler)(RegisterHandlerArgs*);
};

auto& declared() {
  static std::vector<std::pair<std::string_view, void*>> handlers;
  return handlers;
}

}  // namespace

bool declare_handler(std::string_view target, void* handler) {
  declared().emplace_back(target, handler);
  return true;
}

void register_handlers(const Plugin& plugin) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const auto* ffi =
      reinterpret_cast<const FfiExtension*>(plugin.extension(PJRT_Extension_Type_FFI));
  if (!ffi || ffi->base.struct_size < sizeof(FfiExtension)) {
    throw Error(PJRT_Error_Code_UNIMPLEMENTED,
                text("The plugin ", plugin.path(), " cannot register FFI handlers."));
  }
  constexpr std::string_view kPlatform = "host";
  for (const auto& [target, handler] : std::exchange(declared(), {})) {
    RegisterHandlerArgs args{
        .struct_size = offsetof(RegisterHandlerArgs, traits) + sizeof(uint32_t),
        .target = target.data(),
        .target_size = target.size(),
        .handler = handler,
        .platform = kPlatform.data(),
        .platform_size = kPlatform.size()};
    plugin.check(ffi->register_handler(&args));
  }
}

}  // namespace instep::pjrt
