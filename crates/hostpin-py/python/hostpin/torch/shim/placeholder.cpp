// A PrivateUse1 device that computes nothing. PyTorch pins memory only if it has an accelerator.

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "hostpin.h"

namespace {

const hostpin_api* api;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  // With no context, autograd and the optimizers leave its streams alone.
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }

  bool isPinnedPtr(const void* address) const override {
    hostpin_accelerator* host = nullptr;
    hostpin_state state = HOSTPIN_STATE_PAGEABLE;
    return api->accelerator_open("host", &host) == HOSTPIN_OK &&
           api->query(host, address, &state) == HOSTPIN_OK && state != HOSTPIN_STATE_PAGEABLE;
  }

  at::Allocator* getPinnedMemoryAllocator() const override {
    return at::getHostAllocator(c10::kPrivateUse1);
  }
};

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  c10::Device getDevice() const override { return {type(), 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, getDevice());
  }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void synchronizeDevice(c10::DeviceIndex) const override {}

  // Its one stream is always idle, so every event has passed.
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

}  // namespace

// False if another back end has PrivateUse1.
extern "C" C10_EXPORT bool hostpin_torch_placeholder(const hostpin_api* table) {
  if (at::isPrivateUse1HooksRegistered()) {
    return false;
  }
  api = table;
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::impl::registerDeviceGuard(c10::kPrivateUse1, new Guard);
  return true;
}
