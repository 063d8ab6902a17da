#include "instep/advice/dump.h"

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <unistd.h>

#include <c10/util/Exception.h>

#include "instep/base/folder.h"

namespace instep::advice {
namespace {

const std::filesystem::path& folder() {
  static const char* const chosen = std::getenv("INSTEP_DUMP");
  static const std::filesystem::path path = folder_named(chosen ? chosen : "");
  return path;
}

}  // namespace

bool is_dumping() { return !folder().empty(); }

void dump(const graph::Program& program, const target::Target& target) {
  if (!is_dumping()) return;
  static std::atomic<int> count = 0;
  std::error_code ignored;
  std::filesystem::create_directories(folder(), ignored);
  const auto path =
      folder() / text(getpid(), "-", std::setfill('0'), std::setw(4), ++count, ".mlir");
  if (!(std::ofstream(path) << target.print(program, /*with_lines=*/true))) {
    TORCH_WARN_ONCE("Cannot write ", path, ". Set INSTEP_DUMP to a folder that you can write to.");
  }
}

}  // namespace instep::advice
