#include "instep/runtime/disk_cache.h"

#include <algorithm>
#include <cstdlib>
#include <fcntl.h>
#include <mutex>
#include <sys/stat.h>
#include <vector>

#include <c10/util/Exception.h>
#include <c10/util/hash.h>

#include "instep/base/file_descriptor.h"
#include "instep/base/folder.h"

namespace instep::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".executable";

std::string digest(const std::string& bytes) { return c10::sha1(bytes).str(); }

// Entries are machine code, so nobody else may be able to plant one.
bool make_private_folder(const fs::path& folder) {
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  return stat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::string read_all(int file) {
  struct stat status{};
  if (fstat(file, &status) != 0) return {};
  std::string bytes(status.st_size, '\0');
  return pread(file, bytes.data(), bytes.size(), 0) == status.st_size ? bytes : std::string();
}

}  // namespace

DiskCache::DiskCache(const fs::path& folder, uintmax_t capacity) : capacity_(capacity) {
  if (folder.empty()) return;
  if (make_private_folder(fs::absolute(folder))) {
    folder_ = fs::absolute(folder);
  } else if (std::error_code ignored; fs::is_directory(folder, ignored)) {
    TORCH_WARN(
        "Compiled programs are not kept in ", folder,
        ", since others could plant code there. "
        "Make it your own and run `chmod go-w` on it, or set INSTEP_CACHE to another folder.");
  }
}

fs::path DiskCache::default_folder() {
  // The second is torch_xla's.
  for (const char* variable : {"INSTEP_CACHE", "XLA_PERSISTENT_CACHE_PATH"}) {
    if (const char* chosen = std::getenv(variable)) return folder_named(chosen);
  }
  if (const char* cache = std::getenv("XDG_CACHE_HOME"); cache && *cache) {
    return folder_named(cache) / "instep";
  }
  const char* home = std::getenv("HOME");
  return home && *home ? fs::path(home) / ".cache" / "instep" : fs::path();
}

void DiskCache::visit(const std::string& key, const std::function<bool(std::string_view)>& use,
                      const std::function<std::string()>& make) const {
  const std::string name = digest(key);
  const fs::path path = folder_ / (name + std::string(kExtension));
  const FileDescriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  // A record lock, because a forked data loader would inherit, and so keep, any other kind.
  if (!file || lockf(file.get(), F_LOCK, 0) != 0) {
    make();
    return;
  }

  // A file is its payload's digest, then the payload; one that was cut or altered does not match.
  const std::string stored = read_all(file.get());
  if (stored.size() > name.size()) {
    const std::string payload = stored.substr(name.size());
    if (stored.starts_with(digest(payload)) && use(payload)) {
      futimens(file.get(), nullptr);
      return;
    }
  }
  const std::string payload = make();
  const std::string entry = digest(payload) + payload;
  if (ftruncate(file.get(), 0) != 0 || pwrite(file.get(), entry.data(), entry.size(), 0) < 0)
    return;
  // Listing the folder for every small entry would cost more than compiling it.
  static std::mutex mutex;
  static uintmax_t unweighed = std::numeric_limits<uintmax_t>::max() / 2;
  const std::scoped_lock lock(mutex);
  unweighed += entry.size();
  if (unweighed > capacity_ / 64) {
    unweighed = 0;
    evict();
  }
}

void DiskCache::evict() const {
  struct Entry {
    fs::file_time_type used;
    uintmax_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error), end; file != end; file.increment(error)) {
    if (file->path().extension() != kExtension) continue;
    Entry entry{file->last_write_time(error), file->file_size(error), file->path()};
    if (!error) entries.push_back(std::move(entry));
  }
  std::ranges::sort(entries, std::greater(), &Entry::used);
  uintmax_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > capacity_) fs::remove(entry.path, error);
  }
}

}  // namespace instep::runtime
