#include "instep/device/checksum.h"

#include <algorithm>

#include "instep/base/vectorized.h"
#include "instep/device/storage.h"
#include "instep/device/transfer.h"

namespace instep::device {
namespace {

// It stays in the cache between being copied and being hashed.
constexpr int64_t kChunkBytes = int64_t{512} << 10U;

// Each word has an odd factor of its own, so a change of any one, or a swap, changes the sum.
INSTEP_VECTORIZED uint64_t weighted_sum(std::span<const uint32_t> words) {
  uint64_t sum = 0;
  for (uint32_t i = 0; i < words.size(); ++i) {
    sum += uint64_t{words[i]} * ((2 * i + 1) * 0x9E3779B1U);
  }
  return sum;
}

}  // namespace

uint64_t checksum(const at::Tensor& tensor) {
  at::Tensor dense = tensor.detach();
  // An accelerator is slow to give its arrays in parts.
  const bool reads_in_parts = dense.is_xla() && dense.is_non_overlapping_and_dense() &&
                              storage_of(dense).device().target().has_host_memory;
  if (!reads_in_parts) dense = dense.cpu();
  if (!dense.is_non_overlapping_and_dense()) dense = dense.contiguous();

  const auto bytes = static_cast<int64_t>(dense.nbytes());
  std::vector<uint32_t> words;
  uint64_t hash = 0;
  for (int64_t start = 0; start < bytes; start += kChunkBytes) {
    const int64_t size = std::min(kChunkBytes, bytes - start);
    words.resize((size + 3) / 4);
    words.back() = 0;
    const auto chunk = std::as_writable_bytes(std::span(words)).first(size);
    if (reads_in_parts) {
      read(storage_of(dense), dense.storage_offset() * dense.element_size() + start, chunk);
    } else {
      std::copy_n(static_cast<const std::byte*>(dense.const_data_ptr()) + start, size,
                  chunk.begin());
    }
    hash = hash * 0x9E3779B97F4A7C15ULL + weighted_sum(words);
  }
  return hash;
}

}  // namespace instep::device
