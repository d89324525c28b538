// PyTorch's own host cache over malloc, and hostpin's C API, behind functions that the benchmark loads.
// The timed loops are here, so that the compiler may inline PyTorch's code into them.

#include <ATen/core/CachingHostAllocator.h>
#include <hostpin.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

struct Cache final : at::CachingHostAllocatorImpl<c10::Stream, int> {
  using Block = at::HostBlock<c10::Stream>;

  void allocate_host_memory(size_t size, void** start) override { *start = std::malloc(size); }
  void free_block(Block* block) override { std::free(block->ptr_); }
  void record_stream(std::optional<std::vector<int>>&, c10::Stream) override {}
  bool query_event(int&) override { return true; }
  c10::Stream get_current_stream() const override {
    return c10::Stream(c10::Stream::DEFAULT, c10::Device(c10::kCPU));
  }
  bool stream_is_capturing(c10::Stream) const override { return false; }
};

}  // namespace

extern "C" {

Cache* peer_new() { return new Cache; }

void peer_delete(Cache* cache) {
  cache->empty_cache();
  delete cache;
}

void* peer_alloc(Cache* cache, size_t size) { return cache->allocate(size).second; }

void peer_free(Cache* cache, void* block) { cache->free(block); }

size_t peer_peak_held(Cache* cache) { return cache->getStats().allocated_bytes.peak; }

// Allocates and frees each of `sizes` in turn, `rounds` times.
void peer_cycle(Cache* cache, const size_t* sizes, size_t count, size_t rounds) {
  for (size_t round = 0; round < rounds; round++) {
    for (size_t at = 0; at < count; at++) {
      cache->free(cache->allocate(sizes[at]).second);
    }
  }
}

// The same through hostpin's C API. Returns whether every call succeeded.
bool c_api_cycle(const size_t* sizes, size_t count, size_t rounds) {
  hostpin_accelerator* accelerator;
  hostpin_pool* pool;
  if (hostpin_accelerator_auto(&accelerator) != HOSTPIN_OK ||
      hostpin_default_pool(accelerator, &pool) != HOSTPIN_OK) {
    return false;
  }
  for (size_t round = 0; round < rounds; round++) {
    for (size_t at = 0; at < count; at++) {
      void* block;
      if (hostpin_alloc(pool, sizes[at], nullptr, &block) != HOSTPIN_OK ||
          hostpin_free(block) != HOSTPIN_OK) {
        return false;
      }
    }
  }
  return true;
}

// Gives `fences` fences by address to regions chosen among `count`. Returns the nanoseconds for one,
// or a negative number if a call failed.
double c_api_fences(size_t count, size_t fences) {
  const size_t len = 4096;
  std::vector<char> memory((count + 1) * len);
  char* start = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % len;
  std::vector<hostpin_region*> regions(count);
  hostpin_accelerator* accelerator;
  bool failed = hostpin_accelerator_auto(&accelerator) != HOSTPIN_OK;
  for (size_t at = 0; at < count; at++) {
    failed |= hostpin_region_register(accelerator, start + at * len, len, nullptr, nullptr, nullptr,
                                      &regions[at]) != HOSTPIN_OK;
  }
  std::minstd_rand random;
  auto has_passed = [](void*) { return true; };
  auto began = std::chrono::steady_clock::now();
  for (size_t turn = 0; turn < fences; turn++) {
    char* address = start + random() % (count * len);
    failed |= hostpin_keep_until(address, has_passed, nullptr, nullptr) != HOSTPIN_OK;
  }
  std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - began;
  for (hostpin_region* region : regions) {
    failed |= hostpin_region_close(region) != HOSTPIN_OK;
  }
  return failed ? -1 : time.count() / fences;
}
}
