#include "instep/pjrt/plugin.h"

#include <cstdlib>
#include <dlfcn.h>
#include <map>
#include <mutex>
#include <span>

#include "instep/base/text.h"

namespace instep::pjrt {
namespace {

// The first in which a loaded executable can be given new options.
constexpr int kOldestMinorVersion = 70;

// Programs are sent as text, which a plugin cannot convert from another version.
void check_stablehlo(const Plugin& plugin) {
  const std::vector<int64_t> oldest_written{1, 0, 0};
  const std::vector<int64_t> newest_written{1, 13, 0};
  const auto newest = plugin.version_of("stablehlo_current_version");
  const auto oldest = plugin.version_of("stablehlo_minimum_version");
  const bool is_too_old = !newest.empty() && newest < oldest_written;
  if (!is_too_old && oldest <= newest_written) return;
  throw Error(
      PJRT_Error_Code_FAILED_PRECONDITION,
      text(plugin.path(), " reads StableHLO ", join(oldest, "."), " to ", join(newest, "."),
           ", and Instep's programs suit ", join(oldest_written, "."), " to ",
           join(newest_written, "."), ". Upgrade ", is_too_old ? "the plugin." : "Instep."));
}

}  // namespace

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
  if (!api_) throw Error(PJRT_Error_Code_INTERNAL, text("GetPjrtApi of ", path_, " gave nothing."));
  if (version().major_version != PJRT_API_MAJOR || version().minor_version < kOldestMinorVersion) {
    throw Error(PJRT_Error_Code_FAILED_PRECONDITION,
                text(path_, " speaks PJRT ", version().major_version, ".", version().minor_version,
                     ", and Instep needs ", PJRT_API_MAJOR, ".", kOldestMinorVersion,
                     " or a later ", PJRT_API_MAJOR, ".x. Upgrade ",
                     version().major_version > PJRT_API_MAJOR ? "Instep." : "the plugin."));
  }
  INSTEP_PJRT(*this, Plugin_Initialize);
  check_stablehlo(*this);
}

std::vector<int64_t> Plugin::version_of(std::string_view attribute) const {
  const auto found = INSTEP_PJRT(*this, Plugin_Attributes);
  for (const PJRT_NamedValue& each : std::span(found.attributes, found.num_attributes)) {
    if (std::string_view(each.name, each.name_size) == attribute &&
        each.type == PJRT_NamedValue_kInt64List) {
      return {each.int64_array_value, each.int64_array_value + each.value_size};
    }
  }
  return {};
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

void destroy(const Plugin& plugin, PJRT_TopologyDescription* topology) {
  INSTEP_PJRT(plugin, TopologyDescription_Destroy, .topology = topology);
}

}  // namespace instep::pjrt
