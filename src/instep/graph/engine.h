#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "instep/graph/disk_cache.h"
#include "instep/graph/program.h"
#include "instep/pjrt/client.h"

namespace instep::graph {

// A program's place in the cache, filled by the first stream that needs it.
class Compiled {
 private:
  friend class Engine;
  std::mutex mutex_;
  std::optional<pjrt::Executable> executable_;
  std::atomic<bool> is_built_ = false;
  // Keeps their ids from changing while this entry is known by them.
  std::vector<FragmentPtr> fragments_;
};

// A PJRT client and the programs compiled for it. Replicas that are threads share one.
class Engine {
 public:
  struct Lookup {
    std::shared_ptr<Compiled> compiled;
    bool is_new;
  };

  Engine(const std::string& plugin_path, int device_count);

  const pjrt::Client& client() const { return client_; }
  bool is_cpu() const { return is_cpu_; }

  // Quick: it makes no text and compiles nothing.
  Lookup look_up(const Program& program);
  static bool is_built(const Compiled& compiled) { return compiled.is_built_; }
  // Compiles the program, or loads it from disk, unless that has been done.
  const pjrt::Executable& executable(Compiled& compiled, const Program& program);

 private:
  pjrt::Executable build(const Program& program) const;

  pjrt::Client client_;
  bool is_cpu_;
  pjrt::CompileOptions options_;
  DiskCache disk_;
  // All besides the program that decides what the compiler makes.
  std::string toolchain_;

  std::mutex mutex_;
  using Recent = std::list<std::pair<const Key*, std::shared_ptr<Compiled>>>;
  Recent recent_;  // The latest to be used comes first.
  std::unordered_map<Key, Recent::iterator, KeyHash> places_;
};

}  // namespace instep::graph
