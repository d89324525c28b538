// PyTorch's host allocator, served by hostpin's C table.
//
// PyTorch's interface is outside its stable ABI, so this is compiled against the user's copy.
// Nothing here is ever destroyed, because tensors are freed during and after static destruction.
// Allocating, copying and freeing share no lock here unless a graph or a history is being recorded.
// Before any lock they ask hostpin, which refuses in a forked child that may have inherited it held.

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>

#include <map>

#include "history.h"
#include "host_pools.h"
#include "hostpin.h"

namespace {

// The handle that names another stream on each thread, in CUDA and in the runtimes shaped like it.
constexpr uintptr_t kPerThreadStream = 2;

// One of PyTorch's statistics, which threads change without a lock. The two totals only ever grow.
class Counter {
 public:
  void increase(int64_t by) {
    const int64_t added = added_ += by, now = added - removed_;
    for (int64_t peak = peak_; now > peak && !peak_.compare_exchange_weak(peak, now);) {
    }
  }

  void decrease(int64_t by) { removed_ += by; }
  void reset_peak() { peak_ = read().current; }

  void reset_accumulated() {
    added_at_reset_ = added_.load();
    removed_at_reset_ = removed_.load();
  }

  c10::CachingAllocator::Stat read() const {
    // The removals are read first, so that the difference is never negative.
    const int64_t removed = removed_, added = added_;
    return {.current = added - removed,
            .peak = std::max<int64_t>(peak_, added - removed),
            .allocated = added - added_at_reset_,
            .freed = removed - removed_at_reset_};
  }

 private:
  std::atomic<int64_t> added_ = 0, removed_ = 0, peak_ = 0;
  std::atomic<int64_t> added_at_reset_ = 0, removed_at_reset_ = 0;
};

// The graphs that share one of PyTorch's memory pools. A replay uses the captured addresses.
struct Graphs {
  int users = 0;
  c10::DeviceIndex device = -1;
  std::atomic<bool> gone = false;
};

struct Capture {
  c10::MempoolId_t pool;
  std::function<bool(c10::Stream)> covers;
  std::shared_ptr<Graphs> graphs;
  // Its place in the order in which routes and captures began.
  uint64_t serial;
};

const at::AcceleratorHooksInterface& hooks_of(c10::DeviceType type) {
  if (type == c10::kCUDA) {
    return at::detail::getCUDAHooks();
  }
  return at::detail::getPrivateUse1Hooks();
}

// Moves `stat` to a value that was read elsewhere.
void follow(c10::CachingAllocator::Stat& stat, int64_t now) {
  now > stat.current ? stat.increase(now - stat.current) : stat.decrease(stat.current - now);
}

// PyTorch 2.11 cannot ask a stream this, and relies on each capture's own filter.
bool may_be_capturing(const auto& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  }
  return true;
}

class Allocator final : public WithHistory {
 public:
  static inline Allocator* installed = nullptr;

  Allocator(const hostpin_api& api, c10::DeviceType type, std::string driver,
            at::HostAllocator* before)
      : api_(api), type_(type), driver_(std::move(driver)), before_(before), host_pools_(api) {
    check(api_.tag_named("torch", &options_.tag));
  }

  at::DataPtr allocate(size_t len) override {
    if (len == 0) {
      return {nullptr, nullptr, free, c10::kCPU};
    }
    auto block = std::make_unique<Block>(Block{nullptr, len});
    const auto capture = capturing_ ? capture_of(guard().getStream(guard().getDevice())) : std::nullopt;
    // Of a route and a capture, the one that began later has the block.
    const auto* route = HostPools::route();
    const bool routed = route != nullptr && !(capture && capture->serial > route->serial);
    auto* source = routed ? route->pool->get([&] { return open(device_in_use()); }) : pool();
    check(api_.alloc(source, len, &options_, &block->start));
    note_allocated(*block, routed ? route->pool->id : capture ? capture->pool : c10::MempoolId_t());
    void* start = block->start;
    at::DataPtr data(start, block.release(), free, c10::kCPU);
    requests_.increase(1);
    bytes_.increase(len);
    // A captured kernel may read it with no call of record_event.
    if (capture) {
      keep_for(*capture, start);
    }
    return data;
  }

  void copy_data(void* to, const void* from, size_t len) const override {
    default_copy_data(to, from, len);
  }

  bool record_event(void* address, void* context, c10::Stream stream) override {
    if (!api_.owns(address)) {
      return before_ != nullptr && before_->record_event(address, context, stream);
    }
    if (const auto capture = capturing_ ? capture_of(stream) : std::nullopt) {
      keep_for(*capture, address);
      return true;
    }
    // The host driver serves only the placeholder, whose streams never hold work.
    if (driver_ == "host") {
      return true;
    }
    // As in PyTorch's own allocator, one event at the free covers all of a stream's copies. Callers
    // rely on that, and may name a stream before they use it.
    hostpin_accelerator* device = open(stream.device_index());
    void* handle = stream.native_handle();
    check(api_.fence_at_free(address, device, handle));
    // The thread that frees may be another, which cannot reach this one's stream.
    if (reinterpret_cast<uintptr_t>(handle) == kPerThreadStream) {
      check(api_.keep_until_stream(address, device, handle));
    }
    return true;
  }

  // Every torch.cuda.graph calls this, so it leaves reserves and other people's pools alone.
  void empty_cache() override {
    if (pool_ == nullptr && serial_ == 0) {
      return;
    }
    get_stats();
    release_dead_graphs();
    if (pool_ != nullptr) {
      check(api_.pool_shrink(pool_));
    }
    host_pools_.trim_unused();
    get_stats();
  }

  at::HostStats get_stats() override {
    auto pool = HOSTPIN_INIT(hostpin_pool_stats);
    auto all = HOSTPIN_INIT(hostpin_stats);
    check(api_.get_stats(&all));
    if (pool_ != nullptr) {
      check(api_.pool_get_stats(pool_, &pool));
    }
    host_pools_.add_to(pool);
    std::lock_guard lock(mutex_);
    stats_.active_requests = requests_.read();
    stats_.active_bytes = bytes_.read();
    follow(stats_.allocated_bytes, pool.held.current);
    follow(stats_.allocations, pool.slabs_pinned - pool.slabs_released);
    stats_.allocated_bytes.peak = std::max<int64_t>(stats_.allocated_bytes.peak, pool.held.peak);
    stats_.num_host_alloc = stats_.allocations.allocated =
        pool.slabs_pinned - pool_at_reset_.slabs_pinned;
    stats_.num_host_free = stats_.allocations.freed =
        pool.slabs_released - pool_at_reset_.slabs_released;
    stats_.host_alloc_time.count = all.register_calls - all_at_reset_.register_calls;
    stats_.host_alloc_time.total = (all.register_seconds - all_at_reset_.register_seconds) * 1e6;
    stats_.host_free_time.count = all.unregister_calls - all_at_reset_.unregister_calls;
    stats_.host_free_time.total = (all.unregister_seconds - all_at_reset_.unregister_seconds) * 1e6;
    pool_seen_ = pool;
    all_seen_ = all;
    return stats_;
  }

  void reset_accumulated_stats() override {
    get_stats();
    std::lock_guard lock(mutex_);
    pool_at_reset_ = pool_seen_;
    all_at_reset_ = all_seen_;
    requests_.reset_accumulated();
    bytes_.reset_accumulated();
    stats_.allocations.reset_accumulated();
    stats_.allocated_bytes.reset_accumulated();
  }

  void reset_peak_stats() override {
    check(api_.reset_peaks());
    get_stats();
    std::lock_guard lock(mutex_);
    requests_.reset_peak();
    bytes_.reset_peak();
    stats_.allocations.reset_peak();
    stats_.allocated_bytes.reset_peak();
  }

  // PyTorch calls these three around every graph, and their defaults throw.
  void begin_allocate_to_pool(c10::MempoolId_t pool,
                              std::function<bool(c10::Stream)> covers) override {
    TORCH_CHECK(!host_pools_.has(pool), "hostpin: a HostMemPool cannot be a graph's pool");
    std::lock_guard lock(mutex_);
    auto& graphs = graphs_[pool];
    if (graphs == nullptr) {
      graphs = std::make_shared<Graphs>();
    }
    graphs->users += 1;
    captures_.push_back({pool, std::move(covers), graphs, ++serial_});
    process_ = getpid();
    capturing_ = true;
  }

  void end_allocate_to_pool(c10::MempoolId_t pool) override {
    std::unique_lock lock(mutex_);
    auto ours = [&](const Capture& capture) { return capture.pool == pool; };
    if (auto found = std::find_if(captures_.begin(), captures_.end(), ours);
        found != captures_.end()) {
      captures_.erase(found);
    }
    capturing_ = !captures_.empty();
    lock.unlock();
    // Blocks that were freed during the capture get their events now, while their streams live.
    auto unused = HOSTPIN_INIT(hostpin_stats);
    api_.get_stats(&unused);
  }

  void release_pool(c10::MempoolId_t pool) override {
    if (host_pools_.release(pool)) {
      return trim_unused_pools();
    }
    std::lock_guard lock(mutex_);
    if (auto found = graphs_.find(pool); found != graphs_.end() && --found->second->users == 0) {
      if (found->second->device >= 0) {
        dead_graphs_.push_back(found->second);
      }
      graphs_.erase(found);
    }
  }

  // These serve torch.cuda.HostMemPool. They override nothing in a PyTorch that is older than it.
  void create_pool(c10::MempoolId_t pool) { host_pools_.create(pool); }
  bool retain_pool(c10::MempoolId_t pool) { return host_pools_.retain(pool); }
  bool is_host_mem_pool(c10::MempoolId_t pool) { return host_pools_.has(pool); }

  int get_pool_use_count(c10::MempoolId_t pool) {
    std::lock_guard lock(mutex_);
    auto found = graphs_.find(pool);
    return found == graphs_.end() ? host_pools_.uses(pool) : found->second->users;
  }

  void begin_allocate_current_thread_to_pool(c10::MempoolId_t pool) {
    host_pools_.begin_route(pool, ++serial_);
  }

  void end_allocate_current_thread_to_pool(c10::MempoolId_t pool) {
    host_pools_.end_route(pool);
    if (host_pools_.uses(pool) == 0) {
      trim_unused_pools();
    }
  }

 private:
  // Destructors call this, so it must not throw in a forked child or at exit.
  void trim_unused_pools() {
    try {
      get_stats();
      host_pools_.trim_unused();
    } catch (const c10::Error&) {
    }
  }

  void check(hostpin_status status) const {
    TORCH_CHECK(status == HOSTPIN_OK, "hostpin: ", api_.last_error());
  }

  const c10::impl::DeviceGuardImplInterface& guard() const {
    return *c10::impl::getDeviceGuardImpl(type_);
  }

  hostpin_accelerator* open(c10::DeviceIndex index) {
    auto& slot = devices_.at(std::max<int>(index, 0));
    hostpin_accelerator* device = slot;
    if (device == nullptr) {
      check(api_.accelerator_open((driver_ + ":" + std::to_string(std::max<int>(index, 0))).c_str(),
                                  &device));
      slot = device;
    }
    return device;
  }

  // A new thread starts on device 0, where a context would be made on another rank's device.
  c10::DeviceIndex device_in_use() const {
    const auto& hooks = hooks_of(type_);
    auto index = guard().getDevice().index();
    for (c10::DeviceIndex other = 0; other < guard().deviceCount(); ++other) {
      if (!hooks.hasPrimaryContext(index) && hooks.hasPrimaryContext(other)) {
        index = other;
      }
    }
    return index;
  }

  // It is chosen late, when the process has chosen its device.
  hostpin_pool* pool() {
    hostpin_pool* pool = pool_;
    if (pool == nullptr) {
      check(api_.default_pool(open(device_in_use()), &pool));
      pool_ = pool;
    }
    return pool;
  }

  static void free(void* context) {
    auto* block = static_cast<Block*>(context);
    if (block == nullptr) {
      return;
    }
    // This comes first, since the address may be handed out again at once.
    if (installed->is_history_enabled() && installed->api_.owns(block->start)) {
      installed->trace_free(*block);
    }
    // If hostpin refuses, the block stays among the live ones.
    if (installed->api_.free(block->start) == HOSTPIN_OK) {
      installed->requests_.decrease(1);
      installed->bytes_.decrease(block->len);
      installed->forget(*block);
      delete block;
    }
  }

  // The newest of PyTorch's captures that `stream` is in, if there is any.
  std::optional<Capture> capture_of(c10::Stream stream) {
    // A default stream is never captured, and asking about it would make a context on its device.
    if (getpid() != process_ || stream.id() == 0 || !may_be_capturing(stream)) {
      return std::nullopt;
    }
    std::lock_guard lock(mutex_);
    auto covers = [&](const Capture& capture) { return capture.covers(stream); };
    auto capture = std::find_if(captures_.rbegin(), captures_.rend(), covers);
    if (capture == captures_.rend()) {
      return std::nullopt;
    }
    capture->graphs->device = stream.device_index();
    return *capture;
  }

  void keep_for(const Capture& capture, void* address) {
    using Share = std::shared_ptr<Graphs>;
    auto gone = [](void* share) { return (*static_cast<Share*>(share))->gone.load(); };
    check(api_.keep_until(address, gone, new Share(capture.graphs),
                          [](void* share) { delete static_cast<Share*>(share); }));
  }

  // A destroyed graph's last replay may still be running, in any stream.
  void release_dead_graphs() {
    std::unique_lock lock(mutex_);
    if (capturing_) {
      return;
    }
    auto dead = std::exchange(dead_graphs_, {});
    lock.unlock();
    for (const auto& graphs : dead) {
      // Unlike the wait itself, this goes back to the thread's device without making a context.
      c10::DeviceGuard on_its_device(c10::Device(type_, graphs->device));
      guard().synchronizeDevice(graphs->device);
      graphs->gone = true;
    }
  }

  const hostpin_api& api_;
  const c10::DeviceType type_;
  const std::string driver_;
  at::HostAllocator* const before_;
  hostpin_alloc_options options_ = HOSTPIN_INIT(hostpin_alloc_options);
  std::atomic<hostpin_pool*> pool_ = nullptr;
  std::array<std::atomic<hostpin_accelerator*>, 128> devices_ = {};
  std::atomic<bool> capturing_ = false;
  // The process that is capturing, which a child that is forked meanwhile is not.
  std::atomic<pid_t> process_ = 0;
  std::atomic<uint64_t> serial_ = 0;
  HostPools host_pools_;
  // Every allocation writes to these, so they lie apart from the members that are only read.
  alignas(128) Counter requests_;
  Counter bytes_;

  // Guards the rest. It is never held across a call into hostpin.
  std::mutex mutex_;
  std::map<c10::MempoolId_t, std::shared_ptr<Graphs>> graphs_;
  std::vector<Capture> captures_;
  std::vector<std::shared_ptr<Graphs>> dead_graphs_;
  at::HostStats stats_;
  hostpin_pool_stats pool_seen_ = {}, pool_at_reset_ = {};
  hostpin_stats all_seen_ = {}, all_at_reset_ = {};
};

at::HostAllocator* allocator_of(c10::DeviceType type) {
  try {
    return at::getHostAllocator(type);
  } catch (const c10::Error&) {
    return nullptr;
  }
}

// Empties PyTorch's own cache, and gives the number of its blocks that are still in use.
int64_t retire(at::HostAllocator* before) {
  if (before == nullptr || before->get_stats().allocations.current == 0) {
    return 0;
  }
  before->empty_cache();
  return before->get_stats().allocations.current;
}

}  // namespace

// Gives 0 once installed, or the number of blocks that make it too late, or -1 with a `reason`.
extern "C" C10_EXPORT int64_t hostpin_torch_install(const hostpin_api* api, bool cuda,
                                                    const char* driver, const char** reason) {
  try {
    const auto type = cuda ? c10::kCUDA : c10::kPrivateUse1;
    at::HostAllocator* before = allocator_of(type);
    if (const int64_t in_use = retire(before)) {
      return in_use;
    }
    Allocator::installed = new Allocator(*api, type, driver, before);
    at::setHostAllocator(type, Allocator::installed, UINT8_MAX);
    bool used = false;
    auto undo = c10::make_scope_exit(
        [&] { used ? void() : at::setHostAllocator(type, before, UINT8_MAX); });
    used = hooks_of(type).getPinnedMemoryAllocator() == Allocator::installed;
    TORCH_CHECK(used,
                "the device's back end does not take its pinned memory from at::getHostAllocator");
    return 0;
  } catch (const c10::Error& error) {
    *reason = strdup(error.what_without_backtrace());
  } catch (const std::exception& error) {
    *reason = strdup(error.what());
  }
  return -1;
}
