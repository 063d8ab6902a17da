#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <pjrt_c_api.h>

#include "instep/base/host.h"

namespace instep::pjrt {

// An error in the plugin's own words.
class Error : public std::runtime_error {
 public:
  Error(PJRT_Error_Code code, const std::string& message)
      : std::runtime_error(message), code_(code) {}
  PJRT_Error_Code code() const { return code_; }

 private:
  PJRT_Error_Code code_;
};

// A loaded PJRT plugin. Plugins cannot be unloaded, so references to one stay valid.
class Plugin {
 public:
  static const Plugin& load(const std::string& path);

  const std::string& path() const { return path_; }
  const PJRT_Api_Version& version() const { return api_->pjrt_api_version; }
  // Such as {1, 13, 4} for "stablehlo_current_version". Empty if the plugin does not say.
  std::vector<int64_t> version_of(std::string_view attribute) const;
  void* library() const { return library_; }
  const PJRT_Extension_Base* extension(PJRT_Extension_Type type) const;

  // The one door to PJRT; use it through INSTEP_PJRT. Returns the arguments, results filled in.
  template <class Args>
  Args call(PJRT_Error* (*PJRT_Api::*function)(Args*), std::string_view name, size_t size,
            Args args) const {
    const auto* end = reinterpret_cast<const char*>(api_) + api_->struct_size;
    if (reinterpret_cast<const char*>(&(api_->*function)) >= end || !(api_->*function)) {
      throw_missing(name);
    }
    args.struct_size = size;
    check((api_->*function)(&args));
    return args;
  }

  void check(PJRT_Error* error) const;

 private:
  explicit Plugin(std::string path);
  [[noreturn]] void throw_missing(std::string_view function) const;

  std::string path_;
  void* library_ = nullptr;
  const PJRT_Api* api_ = nullptr;
};

#define INSTEP_PJRT(plugin, Function, ...)                                                 \
  (plugin).call(&PJRT_Api::PJRT_##Function, #Function, PJRT_##Function##_Args_STRUCT_SIZE, \
                PJRT_##Function##_Args{__VA_ARGS__})

void destroy(const Plugin& plugin, PJRT_Buffer* buffer);
void destroy(const Plugin& plugin, PJRT_Client* client);
void destroy(const Plugin& plugin, PJRT_Event* event);
void destroy(const Plugin& plugin, PJRT_Executable* executable);
void destroy(const Plugin& plugin, PJRT_LoadedExecutable* executable);
void destroy(const Plugin& plugin, PJRT_TopologyDescription* topology);

struct Destroyer {
  const Plugin* plugin = nullptr;

  template <class T>
  void operator()(T* object) const noexcept {
    if (forked()) return;
    try {
      destroy(*plugin, object);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a destructor has nobody to tell.
    }
  }
};

template <class T>
using Handle = std::unique_ptr<T, Destroyer>;

template <class T>
Handle<T> own(const Plugin& plugin, T* object) {
  return Handle<T>(object, Destroyer{&plugin});
}

}  // namespace instep::pjrt
