#include "instep/device/generator.h"

#include <array>
#include <cstring>
#include <map>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "instep/device/device.h"

namespace instep::device {
namespace {

// SplitMix64's finalizer: a bijection under which near inputs have unrelated outputs.
uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31U);
}

class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::DeviceIndex index, uint64_t seed)
      : GeneratorImpl({c10::DeviceType::XLA, index}, c10::DispatchKeySet(c10::DispatchKey::XLA)),
        state_{.seed = seed} {}

  static c10::DeviceType device_type() { return c10::DeviceType::XLA; }

  void set_current_seed(uint64_t seed) override { state_ = {.seed = seed}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.draws = offset; }
  uint64_t get_offset() const override { return state_.draws; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "The state of an xla generator has ", sizeof(State),
                " bytes, not ", bytes.numel(), ". Pass what its get_state returned.");
    std::memcpy(&state_, bytes.data(), sizeof(State));
  }

  Draw draw(bool is_common) {
    const std::scoped_lock lock(mutex_);
    const uint64_t base = scramble(state_.seed) ^ scramble(scramble(is_common ? 0 : stream.load()));
    return {.key = scramble(base + ++state_.draws), .counter = scramble(base) >> 1U};
  }

  std::atomic<uint64_t> stream = 0;

 private:
  struct State {
    uint64_t seed = 0;
    uint64_t draws = 0;
  };

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index(), state_.seed);
    copy->state_ = state_;
    copy->stream = stream.load();
    return copy;
  }

  State state_;
};

c10::DeviceIndex resolved(c10::DeviceIndex index) { return index < 0 ? current_index() : index; }

}  // namespace

at::Generator make_generator(c10::DeviceIndex index, uint64_t seed) {
  return at::make_generator<Generator>(resolved(index), seed);
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  static std::mutex mutex;
  static auto* generators = new std::map<c10::DeviceIndex, at::Generator>;
  const std::scoped_lock lock(mutex);
  at::Generator& generator = (*generators)[resolved(index)];
  if (!generator.defined()) {
    generator = make_generator(index, at::detail::getDefaultCPUGenerator().current_seed());
  }
  return generator;
}

uint64_t set_random_stream(c10::DeviceIndex index, uint64_t stream) {
  return default_generator(index).get<Generator>()->stream.exchange(stream);
}

Draw draw(const std::optional<at::Generator>& generator, c10::DeviceIndex index, bool is_common) {
  return at::get_generator_or_default<Generator>(generator, default_generator(index))
      ->draw(is_common);
}

}  // namespace instep::device
