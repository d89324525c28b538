// Kernel launches. Two of PyTorch's kernels are played by name, and any other fails by name,
// because skipping it would give wrong data silently.

#include <cxxabi.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "status.h"

extern "C" int hostpin_sim_occupy(CUstream stream, size_t microseconds);

namespace {

constexpr size_t kCyclesPerMicrosecond = 2000;

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};

thread_local std::vector<Configuration> pushed;
std::mutex mutex;
auto& mangled_names = *new std::unordered_map<const void*, const char*>;

std::string name_of(const void* kernel) {
  std::lock_guard lock(mutex);
  const char* mangled = mangled_names[kernel] ?: "with no name";
  const std::unique_ptr<char, decltype(&free)> plain(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), free);
  return plain ? plain.get() : mangled;
}

// The size of the elements that the kernel fills, or 0 if it is no fill of contiguous memory.
size_t filled_width(const std::string& name) {
  const std::pair<std::string, size_t> widths[] = {
      {"bool", 1},          {"unsigned char", 1}, {"c10::Half", 2}, {"int", 4},
      {"c10::BFloat16", 2}, {"float", 4},         {"long", 8},      {"double", 8}};
  for (const auto& [type, width] : widths) {
    if (name.find("FillFunctor<" + type + ">") != name.npos) {
      return name.find("vectorized_elementwise_kernel") != name.npos ? width : 0;
    }
  }
  return 0;
}

// The simulator sets only bytes, so this sets one element and then doubles what it has.
cudaError_t fill(CUdeviceptr start, size_t count, const unsigned char* value, size_t width,
                 CUstream stream) {
  const size_t len = count * width;
  if (std::equal(value + 1, value + width, value)) {
    return finish(cuMemsetD8Async(start, *value, len, stream));
  }
  for (size_t at = 0; at < width; ++at) {
    TRY(cuMemsetD8Async(start + at, value[at], 1, stream));
  }
  for (size_t done = width; done < len; done *= 2) {
    TRY(cuMemcpyDtoDAsync(start + done, start, std::min(done, len - done), stream));
  }
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  TRY(bind_context());
  const std::string name = name_of(kernel);
  if (const size_t width = filled_width(name)) {
    return fill(*static_cast<CUdeviceptr*>(arguments[2]), *static_cast<int*>(arguments[0]),
                static_cast<unsigned char*>(arguments[1]), width, stream);
  }
  if (name.find("::spin_kernel(") != name.npos) {
    const auto cycles = *static_cast<int64_t*>(arguments[0]);
    return finish(hostpin_sim_occupy(stream, cycles / kCyclesPerMicrosecond));
  }
  return stand_in_lacks(("the kernel " + name).c_str());
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel,
                                void** arguments) {
  return cudaLaunchKernel(kernel, {}, {}, arguments, 0, launch->stream);
}

// NVIDIA's compiler generates the calls to the rest. A kernel's handle is its address on the host.

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**) {}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  std::lock_guard lock(mutex);
  mangled_names[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed.push_back({grid, block, shared, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  const Configuration last = pushed.back();
  pushed.pop_back();
  std::tie(*grid, *block, *shared, *stream) =
      std::tie(last.grid, last.block, last.shared, last.stream);
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
}
