#pragma once

#include <cstdlib>
#include <filesystem>
#include <string_view>

namespace instep {

// The folder that a variable's value names. A quoted "~" has got past the shell, and means home.
inline std::filesystem::path folder_named(std::string_view name) {
  const char* home = std::getenv("HOME");
  if (!home || (name != "~" && !name.starts_with("~/"))) return name;
  return std::string(home).append(name.substr(1));
}

}  // namespace instep
