// The pools behind torch.cuda.HostMemPool, and the threads' routes to them.
//
// Each is a separate pool of hostpin's. It lives while it has an owner or a route, and after that
// until a cache emptying finds that its last block has gone. The lock is never held across a call
// into hostpin, and an allocation does not take it.

#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <map>

#include "hostpin.h"

namespace {

class HostPool {
 public:
  HostPool(const hostpin_api& api, c10::MempoolId_t id) : id(id), api_(api) {}
  ~HostPool() { pool_ == nullptr || api_.pool_release(pool_); }

  // It is made at its first allocation. PyTorch's users bind their threads to a NUMA node, and count
  // on the pages being there.
  hostpin_pool* get(const std::function<hostpin_accelerator*()>& device) {
    if (pool_ == nullptr) {
      unsigned node = 0;
      const std::string numa = syscall(SYS_getcpu, nullptr, &node, nullptr) == 0
                                   ? std::to_string(node)
                                   : std::string("off");
      auto options = HOSTPIN_INIT(hostpin_pool_options);
      options.name = "HostMemPool";
      options.numa = numa.c_str();
      hostpin_pool *made = nullptr, *none = nullptr;
      TORCH_CHECK(api_.pool_create(device(), &options, &made) == HOSTPIN_OK,
                  "hostpin: ", api_.last_error());
      pool_.compare_exchange_strong(none, made) || api_.pool_release(made);
    }
    return pool_;
  }

  hostpin_pool* if_made() const { return pool_; }

  const c10::MempoolId_t id;
  // The lock of `HostPools` guards these two.
  int owners = 1, routes = 0;

 private:
  const hostpin_api& api_;
  std::atomic<hostpin_pool*> pool_ = nullptr;
};

class HostPools {
 public:
  struct Route {
    std::shared_ptr<HostPool> pool;
    // Its place in the order in which routes and captures began.
    uint64_t serial;
  };

  explicit HostPools(const hostpin_api& api) : api_(api) {}

  void create(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(id != c10::MempoolId_t(0, 0), "hostpin: pool (0, 0) is the default pool");
    TORCH_CHECK(pools_.try_emplace(id, std::make_shared<HostPool>(api_, id)).second,
                "hostpin: ", name(id), " already exists");
  }

  bool has(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    return pools_.contains(id);
  }

  int uses(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto pool = find(id);
    return pool ? pool->owners + pool->routes : 0;
  }

  bool retain(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto pool = find(id);
    return pool && pool->owners > 0 && ++pool->owners;
  }

  // It says whether there is such a pool.
  bool release(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto pool = find(id);
    return pool && (--pool->owners, true);
  }

  void begin_route(c10::MempoolId_t id, uint64_t serial) {
    std::lock_guard lock(mutex_);
    auto pool = find(id);
    TORCH_CHECK(pool && pool->owners > 0, "hostpin: ", name(id), " is not a live HostMemPool");
    if (routes_ == nullptr) {
      thread_local AtThreadExit at_exit{*this};
      routes_ = new std::vector<Route>;
    }
    routes_->push_back({pool, serial});
    pool->routes += 1;
  }

  void end_route(c10::MempoolId_t id) {
    TORCH_CHECK(route() && route()->pool->id == id, "hostpin: ", name(id),
                " is not the innermost HostMemPool of this thread");
    std::lock_guard lock(mutex_);
    route()->pool->routes -= 1;
    routes_->pop_back();
  }

  // This thread's innermost route, if it has any.
  static const Route* route() { return routes_ && !routes_->empty() ? &routes_->back() : nullptr; }

  // Gives back the idle memory of the pools that nobody can allocate from any more.
  void trim_unused() {
    for (const auto& pool : all(/*only_unused=*/true)) {
      auto left = HOSTPIN_INIT(hostpin_pool_stats);
      hostpin_pool* made = pool->if_made();
      if (made && (api_.pool_trim(made) || api_.pool_get_stats(made, &left) ||
                   left.slabs_released < left.slabs_pinned || left.held.current > 0)) {
        continue;
      }
      std::lock_guard lock(mutex_);
      past_slabs_ += pools_.erase(pool->id) * left.slabs_pinned;
    }
  }

  // Adds the figures of these pools, and of those that have gone.
  void add_to(hostpin_pool_stats& sum) {
    const uint64_t past = past_slabs_;
    sum.slabs_pinned += past;
    sum.slabs_released += past;
    for (const auto& pool : all(/*only_unused=*/false)) {
      auto its = HOSTPIN_INIT(hostpin_pool_stats);
      if (pool->if_made() && api_.pool_get_stats(pool->if_made(), &its) == HOSTPIN_OK) {
        sum.held.current += its.held.current;
        sum.held.peak += its.held.peak;
        sum.slabs_pinned += its.slabs_pinned;
        sum.slabs_released += its.slabs_released;
      }
    }
  }

 private:
  // Ends the routes that a thread has left open.
  struct AtThreadExit {
    HostPools& pools;

    ~AtThreadExit() {
      while (route() != nullptr) {
        pools.end_route(route()->pool->id);
      }
      delete std::exchange(routes_, nullptr);
    }
  };

  static std::string name(c10::MempoolId_t id) {
    return c10::str("pool (", id.first, ", ", id.second, ")");
  }

  std::shared_ptr<HostPool> find(c10::MempoolId_t id) const {
    auto found = pools_.find(id);
    return found == pools_.end() ? nullptr : found->second;
  }

  std::vector<std::shared_ptr<HostPool>> all(bool only_unused) {
    std::vector<std::shared_ptr<HostPool>> chosen;
    std::lock_guard lock(mutex_);
    for (const auto& [id, pool] : pools_) {
      if (!only_unused || pool->owners + pool->routes == 0) {
        chosen.push_back(pool);
      }
    }
    return chosen;
  }

  // It is a pointer, which other destructors can still read at the thread's exit.
  static inline thread_local std::vector<Route>* routes_ = nullptr;

  const hostpin_api& api_;
  std::atomic<uint64_t> past_slabs_ = 0;
  std::mutex mutex_;
  std::map<c10::MempoolId_t, std::shared_ptr<HostPool>> pools_;
};

}  // namespace
