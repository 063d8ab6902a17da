#include "instep/cpu/tuned/matrix.h"

#include <algorithm>

#include "instep/base/octets.h"

namespace instep::cpu::tuned {
namespace {

// The places [begin, end) in a table.
struct Span {
  int64_t begin;
  int64_t end;
};

// Within each, the offsets of both tables are neighbours.
std::vector<Span> common_runs(Offsets a, Offsets b) {
  if (is_contiguous(a) && is_contiguous(b)) return {{0, std::ssize(a)}};
  std::vector<Span> spans{{0, 1}};
  for (int64_t i = 1; i < std::ssize(a); ++i) {
    if (a[i] != a[i - 1] + 1 || b[i] != b[i - 1] + 1) spans.push_back({i, i});
    ++spans.back().end;
  }
  return spans;
}

// By its start, which is quick to see.
bool has_long_runs(Offsets offsets) {
  return std::ssize(offsets) >= kOctet &&
         (is_contiguous(offsets.first(kOctet)) || is_contiguous(offsets.last(kOctet)) ||
          is_contiguous(offsets.subspan((offsets.size() - kOctet) / 2, kOctet)));
}

template <class From, class To>
struct Copier {
  INSTEP_OCTETS void along_rows() const {
    const std::vector<Span> spans = common_runs(from.columns, to.columns);
    // The processor's own prefetching does not follow short rows that lie far apart.
    constexpr int64_t kAhead = 8;
    const int64_t fetched = std::min<int64_t>(spans[0].end, 8 * kLineFloats);
    for (int64_t i = 0; i < from.height(); ++i) {
      const int64_t next = std::min(i + kAhead, from.height() - 1);
      for (int64_t j = 0; j < fetched; j += kLineFloats) {
        __builtin_prefetch(source + from.rows[next] + from.columns[0] + j);
        __builtin_prefetch(target + to.rows[next] + to.columns[0] + j);
      }
      for (const auto [begin, end] : spans) {
        convert_run(source + from.rows[i] + from.columns[begin],
                    target + to.rows[i] + to.columns[begin], end - begin);
      }
    }
  }

  // The rows of `from` are neighbours there, and the columns of `to`. A ragged end overlaps the
  // square before it.
  INSTEP_OCTETS void turn(Span rows, Span columns) const {
    if (std::min(rows.end - rows.begin, columns.end - columns.begin) < kOctet) {
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        for (int64_t j = columns.begin; j < columns.end; ++j)
          convert_one(source + from.rows[i] + from.columns[j], target + to.rows[i] + to.columns[j]);
      }
      return;
    }
    // Each cache line is finished before others evict it, however they are spaced.
    constexpr int64_t kRows = 64;
    for (int64_t top = rows.begin; top < rows.end; top += kRows) {
      for (int64_t left = columns.begin; left < columns.end; left += kLineFloats) {
        for (int64_t row = top; row < std::min(top + kRows, rows.end); row += kOctet) {
          const int64_t i = std::min(row, rows.end - kOctet);
          for (int64_t column = left; column < std::min(left + kLineFloats, columns.end);
               column += kOctet) {
            const int64_t j = std::min(column, columns.end - kOctet);
            transpose_octets(source + from.rows[i], &from.columns[j], target + to.columns[j],
                             &to.rows[i]);
          }
        }
      }
    }
  }

  void run() const {
    if (has_long_runs(from.columns) || !has_long_runs(from.rows)) return along_rows();
    const std::vector<Span> column_spans = common_runs(to.columns, to.columns);
    for (const Span rows : common_runs(from.rows, from.rows)) {
      for (const Span columns : column_spans) turn(rows, columns);
    }
  }

  const From* source;
  To* target;
  Matrix from;
  Matrix to;
};

}  // namespace

Table offsets_of(Axis axis) {
  Table offsets(axis.size);
#pragma omp simd
  for (int64_t i = 0; i < axis.size; ++i) offsets[i] = i * axis.stride;
  return offsets;
}

Table outer_sum(Offsets outer, Offsets inner) {
  Table sums(outer.size() * inner.size());
  int64_t* next = sums.data();
  for (const int64_t first : outer) {
    for (const int64_t second : inner) *next++ = first + second;
  }
  return sums;
}

std::vector<Run> runs_of(Offsets offsets) {
  std::vector<Run> runs;
  for (const auto [begin, end] : common_runs(offsets, offsets))
    runs.push_back({.offset = offsets[begin], .length = end - begin});
  return runs;
}

void copy(const Matrix& from, const Matrix& to) {
  if (from.height() == 0 || from.width() == 0) return;
  if (!has_long_runs(to.columns) && has_long_runs(to.rows))
    return copy(from.transposed(), to.transposed());
  with_pointer(from.data, [&]<class From>(const From* source) {
    with_pointer(to.data,
                 [&]<class To>(To* target) { Copier<From, To>{source, target, from, to}.run(); });
  });
}

}  // namespace instep::cpu::tuned
