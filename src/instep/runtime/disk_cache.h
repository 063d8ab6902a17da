#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace instep::runtime {

// Compiled programs on disk, shared by the user's processes. It is an optimization only: whatever
// goes wrong with a file, the entry is made again.
class DiskCache {
 public:
  static constexpr uintmax_t kDefaultCapacity = uintmax_t{2} << 30U;

  // An empty path, or a folder that others may write to, turns the cache off.
  explicit DiskCache(const std::filesystem::path& folder, uintmax_t capacity = kDefaultCapacity);

  // INSTEP_CACHE, or else "instep" in the user's cache folder.
  static std::filesystem::path default_folder();

  bool enabled() const { return !folder_.empty(); }

  // Gives the entry for `key` to `use`. If there is none, or `use` returns false, stores what
  // `make` returns. Processes that want the same entry take turns, so only one makes it.
  void visit(const std::string& key, const std::function<bool(std::string_view)>& use,
             const std::function<std::string()>& make) const;

 private:
  void evict() const;

  std::filesystem::path folder_;
  uintmax_t capacity_;
};

}  // namespace instep::runtime
