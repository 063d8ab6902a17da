#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>

#include "instep/graph/propagation.h"

namespace instep::runtime {

// Gives SPMD's programs their shardings, and remembers them.
class Partitioner {
 public:
  using ProgramPtr = std::shared_ptr<const graph::Program>;

  struct Record {
    ProgramPtr program;
    // For each input, whether its sharding was left to the partitioner.
    std::vector<bool> was_free;
    int64_t runs = 0;
  };

  Partitioner(int devices, int hosts, graph::Oracle oracle)
      : devices_(devices), hosts_(hosts), oracle_(std::move(oracle)) {}

  // `inputs` has null for one that may still be divided in any way.
  ProgramPtr partition(const ProgramPtr& program, const hlo::Shardings& inputs);
  // Of the programs that it remembers, the oldest first.
  std::vector<Record> records();

 private:
  struct Entry {
    // It keeps its fragments' ids, by which the entry is known, from changing.
    ProgramPtr recorded;
    std::vector<Record> variants;
  };

  int devices_;
  int hosts_;
  graph::Oracle oracle_;
  std::mutex mutex_;
  std::unordered_map<Key, Entry, KeyHash> entries_;
  std::deque<const Key*> by_age_;
};

}  // namespace instep::runtime
