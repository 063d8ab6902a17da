#pragma once

#include <cstddef>
#include <cstdint>

namespace instep {

// How a number that is computed as a float32 is stored.
enum class Format : uint8_t { kFloat, kBFloat16, kHalf };

// A pointer to numbers of any format. The 16-bit ones need a processor with AVX2.
class Elements {
 public:
  Elements() = default;
  Elements(void* address, Format format)
      : address_(static_cast<std::byte*>(address)), format_(format) {}
  // NOLINTNEXTLINE(google-explicit-constructor): as a pointer converts.
  Elements(float* address) : Elements(address, Format::kFloat) {}

  Format format() const { return format_; }
  bool is_narrow() const { return format_ != Format::kFloat; }
  explicit operator bool() const { return address_ != nullptr; }
  Elements operator+(int64_t count) const {
    return {address_ + count * (is_narrow() ? 2 : 4), format_};
  }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(address_);
  }

  // The first `count` as floats: where they lie, or else in `spare`.
  const float* read(int64_t count, float* spare) const;
  // Where floats should be made so that `write` has least to do.
  float* staged_in(float* spare) const { return is_narrow() ? spare : as<float>(); }
  // Rounds to the nearest, and ties to even.
  void write(const float* floats, int64_t count) const;

 private:
  std::byte* address_ = nullptr;
  Format format_ = Format::kFloat;
};

}  // namespace instep
