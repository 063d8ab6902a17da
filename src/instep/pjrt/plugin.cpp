#include "instep/pjrt/plugin.h"

#include <cstdlib>
#include <dlfcn.h>
#include <map>
#include <mutex>

#include "instep/base/text.h"

namespace instep::pjrt {

const Plugin& Plugin::load(const std::string& path) {
  static std::mutex mutex;
  static auto* loaded = new std::map<std::string, Plugin>;
  const std::scoped_lock lock(mutex);
  auto found = loaded->find(path);
  if (found == loaded->end()) found = loaded->emplace(path, Plugin(path)).first;
  return found->second;
}

Plugin::Plugin(std::string path) : path_(std::move(path)) {
  // Failures reach us as errors; logging them too would print each twice.
  setenv("TF_CPP_MIN_LOG_LEVEL", "3", /*overwrite=*/0);
  watch_for_forks();
  library_ = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library_) {
    throw Error(PJRT_Error_Code_NOT_FOUND, text("Cannot load the PJRT plugin: ", dlerror()));
  }
  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library_, "GetPjrtApi"));
  if (!get_api) {
    throw Error(PJRT_Error_Code_NOT_FOUND,
                text(path_, " is not a PJRT plugin: it does not export GetPjrtApi."));
  }
  api_ = get_api();
  if (version().major_version != PJRT_API_MAJOR) {
    throw Error(PJRT_Error_Code_FAILED_PRECONDITION,
                text(path_, " speaks PJRT ", version().major_version, ".", version().minor_version,
                     ", and Instep speaks ", PJRT_API_MAJOR, ".x."));
  }
  INSTEP_PJRT(*this, Plugin_Initialize);
}

const PJRT_Extension_Base* Plugin::extension(PJRT_Extension_Type type) const {
  const PJRT_Extension_Base* extension = api_->extension_start;
  while (extension && extension->type != type) extension = extension->next;
  return extension;
}

void Plugin::check(PJRT_Error* error) const {
  if (!error) return;
  PJRT_Error_Message_Args message{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE,
                                  .error = error};
  api_->PJRT_Error_Message(&message);
  const std::string words(message.message, message.message_size);
  const PJRT_Error_Code code = INSTEP_PJRT(*this, Error_GetCode, .error = error).code;
  PJRT_Error_Destroy_Args done{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Destroy(&done);
  throw Error(code, words);
}

void Plugin::throw_missing(std::string_view function) const {
  throw Error(PJRT_Error_Code_UNIMPLEMENTED,
              text("The plugin ", path_, " has no PJRT_", function, ". Upgrade it."));
}

void destroy(const Plugin& plugin, PJRT_Buffer* buffer) {
  INSTEP_PJRT(plugin, Buffer_Destroy, .buffer = buffer);
}

void destroy(const Plugin& plugin, PJRT_Client* client) {
  INSTEP_PJRT(plugin, Client_Destroy, .client = client);
}

void destroy(const Plugin& plugin, PJRT_Event* event) {
  INSTEP_PJRT(plugin, Event_Destroy, .event = event);
}

void destroy(const Plugin& plugin, PJRT_Executable* executable) {
  INSTEP_PJRT(plugin, Executable_Destroy, .executable = executable);
}

void destroy(const Plugin& plugin, PJRT_LoadedExecutable* executable) {
  INSTEP_PJRT(plugin, LoadedExecutable_Destroy, .executable = executable);
}

}  // namespace instep::pjrt
