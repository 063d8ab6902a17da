// The contender that gives the cores' peak: it multiplies and adds float32 in registers. It speaks
// as worker.py does.

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <string>

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
using Floats [[gnu::vector_size(kLanes * sizeof(float))]] = float;

// Enough independent sums to keep every unit busy.
constexpr int kSums = 12;
constexpr int64_t kRepeats = 10'000'000;

int64_t multiply_and_add() {
  Floats factor = Floats{} + 0.5F;
  Floats sums[kSums] = {};
  asm volatile("" : "+v"(factor));
  for (int64_t i = 0; i < kRepeats; ++i) {
#pragma GCC unroll kSums
    for (Floats& sum : sums) {
      sum = sum * factor + factor;
      asm volatile("" : "+v"(sum));
    }
  }
  return 2 * kLanes * kSums * kRepeats;
}

}  // namespace

int main() {
  std::ofstream replies(std::string("/dev/fd/") + std::getenv("REPLY_PIPE"));
  replies << "{}\n" << std::flush;
  for (int steps = 0; std::cin >> steps;) {
    int64_t operations = 0;
    for (int step = 0; step < steps; ++step) {
      operations = 0;
#pragma omp parallel reduction(+ : operations)
      operations += multiply_and_add();
    }
    replies << "{\"operations\": " << operations << "}\n" << std::flush;
  }
}
