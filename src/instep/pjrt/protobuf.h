#pragma once

// No package ships XLA's .proto files, and a handful of fields does not repay a protobuf runtime.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace instep::pjrt {

std::string field(uint64_t number, int64_t value);
std::string field(uint64_t number, const std::string& bytes);

// It refers to the bytes that it is made from.
class Message {
 public:
  explicit Message(std::string_view bytes = {});

  // Each gives a field's default if it is absent.
  int64_t integer(uint64_t number) const;
  std::string_view bytes(uint64_t number) const;
  Message message(uint64_t number) const { return Message(bytes(number)); }

  // For repeated fields.
  std::vector<int64_t> integers(uint64_t number) const;
  std::vector<Message> messages(uint64_t number) const;

 private:
  struct Field {
    uint64_t number;
    bool is_integer;
    int64_t integer = 0;
    std::string_view bytes;
  };

  std::vector<Field> fields_;
};

}  // namespace instep::pjrt
