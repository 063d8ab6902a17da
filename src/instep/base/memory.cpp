#include "instep/base/memory.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <sys/resource.h>

namespace instep {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 2;

// The rest of the first line that starts with `label`.
std::optional<std::string> field_of(const char* path, std::string_view label) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(label)) return line.substr(label.size());
  }
  return std::nullopt;
}

int64_t bytes_in(const char* path, std::string_view label, int64_t otherwise) {
  const auto kibibytes = field_of(path, label);
  return kibibytes ? std::stoll(*kibibytes) * 1024 : otherwise;
}

int64_t control_group_limit() {
  int64_t limit = kUnlimited;
  std::filesystem::path group = field_of("/proc/self/cgroup", "0::").value_or("/");
  for (;; group = group.parent_path()) {
    std::ifstream file("/sys/fs/cgroup" / group.relative_path() / "memory.max");
    if (int64_t bytes = 0; file >> bytes) limit = std::min(limit, bytes);
    if (!group.has_relative_path()) return limit;
  }
}

}  // namespace

int64_t available_memory() {
  const int64_t resident =
      std::min(bytes_in("/proc/meminfo", "MemAvailable:", kUnlimited),
               control_group_limit() - bytes_in("/proc/self/status", "RssAnon:", 0));
  int64_t available = resident + bytes_in("/proc/meminfo", "SwapFree:", 0);
  if (rlimit space{}; getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur < kUnlimited) {
    available = std::min(available, static_cast<int64_t>(space.rlim_cur) -
                                        bytes_in("/proc/self/status", "VmSize:", 0));
  }
  return std::max<int64_t>(available, 0);
}

}  // namespace instep
