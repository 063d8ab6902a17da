#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "instep/pjrt/compile_options.h"
#include "instep/pjrt/plugin.h"

namespace instep::pjrt {

// What the compiler has made of a program.
class OptimizedProgram {
 public:
  // A grid of devices, with a dimension for each of an array's, and then any for its copies. Both
  // are empty if every device has all of it.
  struct Tiles {
    std::vector<int64_t> grid;
    std::vector<int64_t> devices;
  };

  struct Collective {
    // Such as "all_gather".
    std::string kind;
    // Zero for all devices.
    int64_t group_size;
    // The larger of what a member gives and gets.
    int64_t bytes;
    // The locations of the op that it serves and of those before it, the nearest first.
    std::string origin;
  };

  OptimizedProgram(const Plugin& plugin, PJRT_Executable* executable);
  // For one that was compiled with no device, which a GPU's plugin gives only as a file. Call the
  // first on its options, and the second after it has been compiled. The folder is removed again.
  static void dump_to(const std::filesystem::path& folder, CompileOptions& options);
  explicit OptimizedProgram(const std::filesystem::path& folder);

  std::vector<Tiles> parameter_tiles() const;
  // One that the compiler has merged with others is still listed alone.
  std::vector<Collective> collectives() const;

 private:
  // An xla.HloModuleProto.
  std::string module_;
};

}  // namespace instep::pjrt
