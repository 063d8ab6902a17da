#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "instep/device/device.h"

namespace instep::device {
namespace {

// A device has one stream, so its work is in order and events have nothing to do.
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
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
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
