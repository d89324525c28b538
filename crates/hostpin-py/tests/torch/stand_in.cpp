// A PrivateUse1 back end, as a vendor's plugin is, whose streams and memory are a simulator's.
// Its tensors can be made, viewed and copied whole, and nothing else.

#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <dlfcn.h>
#include <torch/library.h>

namespace {

constexpr auto kType = c10::kPrivateUse1;
const c10::Device kDevice(kType, 0);

void* simulator;
// Biren's plugin gives PyTorch no stream's handle, and keeps a pinned allocator of its own.
bool is_like_biren;
// A stream's id is its handle.
c10::StreamId current;

template <class Result = int>
Result sim(const std::string& function, auto... arguments) {
  using Function = Result(decltype(size_t(arguments))...);
  return ((Function*)dlsym(simulator, ("hostpin_sim_" + function).c_str()))(size_t(arguments)...);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override {
    return is_like_biren ? c10::GetCPUAllocator() : at::getHostAllocator(kType);
  }
};

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, kDevice, current);
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return is_like_biren ? NoOpDeviceGuardImpl::getStreamNativeHandle(stream) : (void*)stream.id();
  }
  void synchronizeDevice(c10::DeviceIndex) const override { sim("synchronize", current); }
};

// It never uses memory twice, so `record_stream` has nothing to do.
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t len) override {
    return {len == 0 ? nullptr : (void*)sim<size_t>("alloc_device", len), kDevice};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false); }
} allocator;

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device>, std::optional<bool>) {
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(shape, strides, &allocator, keys,
                                           dtype.value_or(at::kFloat));
}

at::Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat>) {
  return empty_strided(shape, c10::contiguous_strides(shape), dtype, {}, {}, {});
}

at::Tensor& set(at::Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef shape,
                at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return tensor;
}

// As in Biren's plugin, a copy keeps only the plugin's own pinned memory from reuse.
at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  TORCH_CHECK(from.is_contiguous() && to.is_contiguous() && from.nbytes() == to.nbytes());
  const char* way = from.is_cpu() ? "upload" : "download";
  TORCH_CHECK(sim(way, to.data_ptr(), from.data_ptr(), to.nbytes(), current) == 0);
  TORCH_CHECK(non_blocking || sim("synchronize", current) == 0);
  return to;
}

void record_stream(at::Tensor&, at::Stream) {}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("set_.source_Storage_storage_offset", set);
  library.impl("_copy_from", copy);
  library.impl("record_stream", record_stream);
}

extern "C" C10_EXPORT void start(void* library, size_t stream, bool biren) {
  std::tie(simulator, current, is_like_biren) = std::tie(library, stream, biren);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::impl::registerDeviceGuard(kType, new Guard);
  c10::SetAllocator(kType, &allocator);
}

// A back end that uses PyTorch's host allocator calls this after it has queued a copy.
extern "C" C10_EXPORT bool record_event(void* address) {
  return at::getHostAllocator(kType)->record_event(address, nullptr, Guard().getStream(kDevice));
}
