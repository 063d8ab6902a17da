#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>

namespace instep {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

template <class Range, class Format>
std::string join(const Range& items, std::string_view separator, Format format) {
  std::string out;
  bool first = true;
  for (const auto& item : items) {
    if (!first) out += separator;
    out += format(item);
    first = false;
  }
  return out;
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, []<class Item>(const Item& item) {
    // Shapes are joined for every rule that is checked, and a stream is slow to make.
    if constexpr (std::is_same_v<Item, int64_t>) {
      return std::to_string(item);
    } else {
      return text(item);
    }
  });
}

}  // namespace instep
