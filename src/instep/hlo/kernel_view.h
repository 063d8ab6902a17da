#pragma once

// How a call of a CPU kernel says where each operand lies in its buffer: an attribute that has, for
// each, its rank (-1 if it is absent), offset, sizes and strides.

#include <optional>
#include <span>
#include <string_view>

#include "instep/hlo/type.h"

namespace instep::hlo {

struct KernelView {
  static constexpr std::string_view kAttribute = "views";
  // In place of an offset. The operand is then all of its buffer, whatever that one's sizes, and
  // `strides` says which of its dimensions each is. So a view holds for any device's part.
  static constexpr int64_t kPermutedBuffer = -1;

  static void append(const std::optional<KernelView>& view, Shape& views) {
    views.push_back(view ? std::ssize(view->sizes) : -1);
    if (!view) return;
    views.push_back(view->offset);
    views.insert(views.end(), view->sizes.begin(), view->sizes.end());
    views.insert(views.end(), view->strides.begin(), view->strides.end());
  }

  // Removes the first.
  static std::optional<KernelView> take(std::span<const int64_t>& views) {
    const std::span<const int64_t> own = views.subspan(1);
    const int64_t rank = views[0];
    views = own.subspan(rank < 0 ? 0 : 1 + 2 * rank);
    if (rank < 0) return std::nullopt;
    return KernelView{own[0], own.subspan(1, rank), own.subspan(1 + rank, rank)};
  }

  int64_t offset = 0;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
};

}  // namespace instep::hlo
