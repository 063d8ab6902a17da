#include "instep/pjrt/protobuf.h"

#include <algorithm>

namespace instep::pjrt {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.at(0));
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) break;
  }
  return value;
}

}  // namespace

std::string field(uint64_t number, int64_t value) {
  return varint(number << 3U | kVarint) + varint(static_cast<uint64_t>(value));
}

std::string field(uint64_t number, const std::string& bytes) {
  return varint(number << 3U | kDelimited) + varint(bytes.size()) + bytes;
}

Message::Message(std::string_view bytes) {
  while (!bytes.empty()) {
    const uint64_t key = take_varint(bytes);
    const uint64_t type = key & 7U;
    Field& own = fields_.emplace_back(Field{.number = key >> 3U, .is_integer = type == kVarint});
    if (own.is_integer) {
      own.integer = static_cast<int64_t>(take_varint(bytes));
      continue;
    }
    const size_t size = type == kDelimited ? take_varint(bytes) : type == kFixed64 ? 8 : 4;
    own.bytes = bytes.substr(0, size);
    bytes = bytes.substr(size);
  }
}

int64_t Message::integer(uint64_t number) const {
  const auto found = std::ranges::find(fields_, number, &Field::number);
  return found == fields_.end() ? 0 : found->integer;
}

std::string_view Message::bytes(uint64_t number) const {
  const auto found = std::ranges::find(fields_, number, &Field::number);
  return found == fields_.end() ? std::string_view() : found->bytes;
}

std::vector<int64_t> Message::integers(uint64_t number) const {
  std::vector<int64_t> values;
  for (const Field& each : fields_) {
    if (each.number != number) continue;
    if (each.is_integer) values.push_back(each.integer);
    for (std::string_view packed = each.bytes; !packed.empty();)
      values.push_back(static_cast<int64_t>(take_varint(packed)));
  }
  return values;
}

std::vector<Message> Message::messages(uint64_t number) const {
  std::vector<Message> found;
  for (const Field& each : fields_) {
    if (each.number == number) found.emplace_back(each.bytes);
  }
  return found;
}

}  // namespace instep::pjrt
