// A PrivateUse1 back end, as a vendor's plugin is, whose streams are the CUDA simulator's.
// It has no tensors: the paths that need them are tested on PyTorch's CUDA build.

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

constexpr auto kType = c10::kPrivateUse1;

// The device has this one stream.
size_t handle;
int (*synchronize)(size_t stream);
bool uses_slot;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override {
    return uses_slot ? at::getHostAllocator(kType) : c10::GetCPUAllocator();
  }
};

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return {kType, 0}; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, getDevice());
  }
  void* getStreamNativeHandle(c10::Stream) const override { return (void*)handle; }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(handle); }
};

}  // namespace

extern "C" C10_EXPORT void start(size_t stream, int (*wait)(size_t), bool slot) {
  std::tie(handle, synchronize, uses_slot) = std::tie(stream, wait, slot);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::impl::registerDeviceGuard(kType, new Guard);
}

// A back end calls this after it has queued a copy.
extern "C" C10_EXPORT bool record_event(void* address) {
  return at::getHostAllocator(kType)->record_event(address, nullptr, Guard().getStream(kType));
}
