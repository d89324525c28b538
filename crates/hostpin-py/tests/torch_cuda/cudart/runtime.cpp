// A stand-in for libcudart that forwards to the CUDA simulator's driver API.
//
// PyTorch and hostpin then share one device, with its streams, faults and violations. As in CUDA 12
// and later, cudaSetDevice makes a context, queries make none, and the other calls make the first
// device's if the thread has none. Handles pass through unchanged.

#include <array>
#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <utility>

#include "status.h"

extern "C" size_t hostpin_sim_capture_of(CUstream stream);
extern "C" int hostpin_sim_replay(cudaGraphExec_t graph, CUstream stream);

namespace {

thread_local cudaError_t last_error = cudaSuccess;
thread_local char lacking[1024] = "";

CUresult start() {
  static std::atomic<bool> started = false;
  const CUresult status = started ? CUDA_SUCCESS : cuInit(0);
  started = status == CUDA_SUCCESS;
  return status;
}

CUresult use_device(int device) {
  CUcontext context = nullptr;
  return start() ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context);
}

CUresult copy(void* to, const void* from, size_t len, cudaMemcpyKind kind, CUstream stream) {
  switch (kind) {
    case cudaMemcpyHostToDevice:
      return cuMemcpyHtoDAsync(CUdeviceptr(to), from, len, stream);
    case cudaMemcpyDeviceToHost:
      return cuMemcpyDtoHAsync(to, CUdeviceptr(from), len, stream);
    case cudaMemcpyDeviceToDevice:
      return cuMemcpyDtoDAsync(CUdeviceptr(to), CUdeviceptr(from), len, stream);
    default:
      return CUresult(stand_in_lacks("copies of that cudaMemcpyKind"));
  }
}

// PyTorch refuses to start unless it finds every driver function that it might call. So each one
// that the simulator lacks gets one of these numbered functions, which fails under its name.
std::array<const char*, 256> absent_names;

// A driver's function leaves the runtime's last error alone.
int fail_in_driver(const char* name) {
  const cudaError_t before = last_error, status = stand_in_lacks(name);
  last_error = before;
  return status;
}

template <size_t... N>
constexpr auto numbered_failures(std::index_sequence<N...>) {
  return std::array{+[] { return fail_in_driver(absent_names[N]); }...};
}

void* failure_called(const char* name) {
  static constexpr auto failures = numbered_failures(std::make_index_sequence<256>());
  static std::mutex mutex;
  static auto& numbers = *new std::map<std::string, size_t>;
  std::lock_guard lock(mutex);
  const auto& [kept, number] = *numbers.try_emplace(name, numbers.size()).first;
  absent_names.at(number) = kept.c_str();
  return reinterpret_cast<void*>(failures[number]);
}

}  // namespace

CUresult bind_context() {
  CUcontext context = nullptr;
  return start() ?: cuCtxGetCurrent(&context) ?: context ? CUDA_SUCCESS : use_device(0);
}

cudaError_t finish(int status) { return status ? last_error = cudaError_t(status) : cudaSuccess; }

extern "C" {

// Errors

cudaError_t stand_in_lacks(const char* what) {
  snprintf(lacking, sizeof lacking, "the stand-in for libcudart lacks %s", what);
  fprintf(stderr, "%s\n", lacking);
  return finish(cudaErrorNotSupported);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t status) {
  const char* name = nullptr;
  return cuGetErrorName(CUresult(status), &name) ? "unrecognized error code" : name;
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorNotSupported && *lacking ? lacking : cudaGetErrorName(status);
}

// Devices

cudaError_t cudaDriverGetVersion(int* version) { return finish(cuDriverGetVersion(version)); }
cudaError_t cudaGetDeviceCount(int* count) { return finish(start() ?: cuDeviceGetCount(count)); }
cudaError_t cudaSetDevice(int device) { return finish(use_device(device)); }
cudaError_t cudaDeviceSynchronize() { return IN_CONTEXT(cuCtxSynchronize()); }

cudaError_t cudaGetDevice(int* device) {
  CUcontext context = nullptr;
  *device = 0;
  return finish(start() ?: cuCtxGetCurrent(&context) ?: context ? cuCtxGetDevice(device) : 0);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* facts, int device) {
  *facts = {};
  facts->major = 9;
  facts->warpSize = 32;
  facts->multiProcessorCount = 132;
  facts->maxThreadsPerBlock = 1024;
  facts->maxThreadsPerMultiProcessor = 2048;
  facts->unifiedAddressing = facts->canMapHostMemory = 1;
  for (int axis = 0; axis < 3; ++axis) {
    facts->maxThreadsDim[axis] = 1024;
    facts->maxGridSize[axis] = 65535;
  }
  TRY(start() ?: cuDeviceGetName(facts->name, sizeof facts->name, device));
  return finish(cuDeviceTotalMem(&facts->totalGlobalMem, device));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return finish(*can = 0); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* found) {
  TRY(start() ?: cuGetProcAddress(name, function, version, flags, nullptr));
  // PyTorch asks to be told of what the driver logs, and the simulator logs nothing.
  if (const std::string_view asked = name;
      asked == "cuLogsRegisterCallback" || asked == "cuLogsUnregisterCallback") {
    *function = reinterpret_cast<void*>(+[] { return CUDA_SUCCESS; });
  }
  *function = *function ?: failure_called(name);
  if (found != nullptr) {
    *found = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

// Memory. Pinned memory is portable, as it is under unified addressing.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return IN_CONTEXT(cuMemGetInfo(free, total));
}

cudaError_t cudaMalloc(void** start, size_t len) {
  return IN_CONTEXT(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(start), len));
}

cudaError_t cudaFree(void* start) {
  return IN_CONTEXT(start ? cuCtxSynchronize() ?: cuMemFree(CUdeviceptr(start)) : 0);
}

cudaError_t cudaHostAlloc(void** start, size_t len, unsigned flags) {
  return IN_CONTEXT(cuMemHostAlloc(start, len, flags | CU_MEMHOSTALLOC_PORTABLE));
}

cudaError_t cudaFreeHost(void* start) {
  return IN_CONTEXT(cuCtxSynchronize() ?: cuMemFreeHost(start));
}

cudaError_t cudaHostRegister(void* start, size_t len, unsigned flags) {
  return IN_CONTEXT(cuMemHostRegister(start, len, flags | CU_MEMHOSTREGISTER_PORTABLE));
}

cudaError_t cudaHostUnregister(void* start) { return IN_CONTEXT(cuMemHostUnregister(start)); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* facts, const void* address) {
  *facts = {};
  CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
  void* into[] = {&facts->type, &facts->device, &facts->devicePointer};
  TRY(start() ?: cuPointerGetAttributes(3, which, into, CUdeviceptr(address)));
  facts->hostPointer = facts->type == cudaMemoryTypeDevice ? nullptr : const_cast<void*>(address);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t len, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return IN_CONTEXT(copy(to, from, len, kind, stream));
}

cudaError_t cudaMemsetAsync(void* start, int byte, size_t len, cudaStream_t stream) {
  return IN_CONTEXT(cuMemsetD8Async(CUdeviceptr(start), byte, len, stream));
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return IN_CONTEXT(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return IN_CONTEXT(cuStreamQuery(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return IN_CONTEXT(cuStreamSynchronize(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return IN_CONTEXT(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return IN_CONTEXT(cuEventCreate(event, flags));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return IN_CONTEXT(cuEventRecord(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return flags ? stand_in_lacks("cudaEventRecordExternal") : cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return finish(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return finish(cuEventSynchronize(event)); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return finish(cuEventDestroy(event)); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return finish(cuEventElapsedTime(milliseconds, start, end));
}

// Graphs. The simulator's graph is its own executable, and lasts as long as the process.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return IN_CONTEXT(cuStreamBeginCapture(stream, CUstreamCaptureMode(mode)));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return IN_CONTEXT(cuStreamEndCapture(stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return IN_CONTEXT(cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus*>(status)));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* count) {
  // PyTorch asks for these at every capture from 2.13 on. The simulator's graphs have no nodes.
  if (dependencies != nullptr) {
    *dependencies = nullptr;
  }
  if (count != nullptr) {
    *count = 0;
  }
  TRY(cudaStreamIsCapturing(stream, status));
  const size_t capture = hostpin_sim_capture_of(stream);
  if (id != nullptr) {
    *id = capture;
  }
  if (graph != nullptr) {
    *graph = reinterpret_cast<cudaGraph_t>(capture);
  }
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  auto* same = reinterpret_cast<CUstreamCaptureMode*>(mode);
  return finish(start() ?: cuThreadExchangeStreamCaptureMode(same));
}

// PyTorch asks only in order to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t* nodes, size_t* count) {
  *count = 1;
  return nodes ? stand_in_lacks("a graph's nodes") : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return IN_CONTEXT(hostpin_sim_replay(graph, stream));
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
}
