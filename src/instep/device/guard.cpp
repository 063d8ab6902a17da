#include <chrono>

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "instep/device/device.h"

namespace instep::device {
namespace {

using Clock = std::chrono::steady_clock;

// A device has one stream, so its work is in order, and only an event that is timed has anything
// to do: it ends the step, waits for it, and keeps the time.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::DeviceType::XLA; }
  c10::Device getDevice() const override { return {type(), current_index()}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index() = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  // Autograd starts a thread for each device, once. Replicas that are threads come later, and run
  // their backward passes themselves.
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }

  c10::Stream getStream(c10::Device device) const override { return getDefaultStream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getDefaultStream(device);
  }
  bool queryStream(const c10::Stream& /*stream*/) const override { return true; }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    if (flag != c10::EventFlag::BACKEND_DEFAULT) return;
    synchronizeStream(stream);
    destroyEvent(*event, index);
    *event = new Clock::time_point(Clock::now());
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    const auto elapsed =
        *static_cast<Clock::time_point*>(second) - *static_cast<Clock::time_point*>(first);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  // FSDP waits for events to bound its memory, which within one program is XLA's affair.
  void synchronizeEvent(void* /*event*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    runtime::Executor& executor = Device::at(index).executor();
    executor.sync();
    executor.wait();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }
};

C10_REGISTER_GUARD_IMPL(XLA, Guard)

}  // namespace
}  // namespace instep::device
