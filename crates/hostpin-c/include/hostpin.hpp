// hostpin for C++17: owners that free what they hold, exceptions, and a memory resource.
//
// hostpin.h says what each call does. get() gives the C handle, for whatever is not wrapped here.
//
// SPDX-License-Identifier: MIT OR Apache-2.0
#ifndef HOSTPIN_HPP
#define HOSTPIN_HPP

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "hostpin.h"

namespace hostpin {

// A failed call. what() is its message.
class error : public std::runtime_error {
 public:
  error(hostpin_status status, const char *message) : runtime_error(message), status_(status) {}
  hostpin_status status() const noexcept { return status_; }

 private:
  hostpin_status status_;
};

// What a memory resource throws, as containers expect. cause() has the status.
class bad_alloc : public std::bad_alloc {
 public:
  explicit bad_alloc(const error &cause) noexcept : cause_(cause) {}
  const char *what() const noexcept override { return cause_.what(); }
  const error &cause() const noexcept { return cause_; }

 private:
  error cause_;
};

// Throws unless a call of the C API succeeded.
inline void check(hostpin_status status) {
  if (status != HOSTPIN_OK) throw error(status, hostpin_last_error());
}

namespace detail {

template <class T, hostpin_status (*release)(T *)>
struct releaser {
  void operator()(T *handle) const noexcept { release(handle); }
};

template <class T, hostpin_status (*release)(T *)>
using owner = std::unique_ptr<T, releaser<T, release>>;

// Calls `function` with `arguments` and a place for its result.
template <class T, class Function, class... Arguments>
T result(Function function, Arguments... arguments) {
  T value{};
  check(function(arguments..., &value));
  return value;
}

// As result(), for a struct that begins with its size.
template <class T, class Function, class... Arguments>
T filled(Function function, Arguments... arguments) {
  T value = HOSTPIN_INIT(T);
  check(function(arguments..., &value));
  return value;
}

inline std::string text(hostpin_status (*write)(char *, size_t, size_t *)) {
  for (std::string text(1024, '\0');;) {
    const auto len = result<size_t>(write, text.data(), text.size());
    const bool fits = len < text.size();
    text.resize(fits ? len : 2 * len);
    if (fits) return text;
  }
}

}  // namespace detail

inline void configure(const std::string &text) { check(hostpin_configure(text.c_str())); }
inline std::string config() { return detail::text(hostpin_config); }
inline hostpin_stats stats() { return detail::filled<hostpin_stats>(hostpin_get_stats); }
inline std::string stats_json() { return detail::text(hostpin_stats_json); }
inline void reset_peaks() { check(hostpin_reset_peaks()); }
inline void trim() { check(hostpin_trim()); }

// A copy that may not have ended. Destroying it does not wait, and the copy goes on.
class transfer {
 public:
  transfer() = default;
  explicit transfer(hostpin_transfer *handle) noexcept : handle_(handle) {}

  bool is_done() const { return !handle_ || detail::result<bool>(hostpin_transfer_is_done, get()); }

  // After it has thrown, it may be called again.
  void wait() {
    if (handle_) check(hostpin_transfer_wait(get()));
    (void)handle_.release();
  }

  hostpin_transfer *get() const noexcept { return handle_.get(); }

 private:
  detail::owner<hostpin_transfer, hostpin_transfer_release> handle_;
};

// A copy that failed to start, of which the driver could not confirm that no part is running.
// Keep both of its ends until wait() has returned.
class transfer_in_doubt : public error {
 public:
  transfer_in_doubt(const error &cause, transfer copy)
      : error(cause), copy_(std::make_shared<transfer>(std::move(copy))) {}
  void wait() const { copy_->wait(); }

 private:
  std::shared_ptr<transfer> copy_;
};

// One device of one driver. It is cheap to copy, and stays open until the process ends.
class accelerator {
 public:
  explicit accelerator(hostpin_accelerator *handle) noexcept : handle_(handle) {}

  static accelerator automatic() {
    return accelerator(detail::result<hostpin_accelerator *>(hostpin_accelerator_auto));
  }

  static accelerator open(const std::string &name) {
    return accelerator(
        detail::result<hostpin_accelerator *>(hostpin_accelerator_open, name.c_str()));
  }

  hostpin_accelerator_info info() const {
    return detail::filled<hostpin_accelerator_info>(hostpin_accelerator_get_info, handle_);
  }

  hostpin_state query(const void *address) const {
    return detail::result<hostpin_state>(hostpin_query, handle_, address);
  }

  hostpin_accelerator *get() const noexcept { return handle_; }

 private:
  hostpin_accelerator *handle_;
};

// A queue of work on a device. Copies of it name the same queue.
class stream {
 public:
  // A new stream, released with its last copy.
  explicit stream(accelerator device)
      : device_(device),
        handle_(detail::result<hostpin_stream>(hostpin_stream_create, device.get()),
                [device](void *handle) { hostpin_stream_release(device.get(), handle); }) {}

  // Stands for the caller's own, such as a cudaStream_t, which must be live whenever this is used.
  static stream borrow(accelerator device, hostpin_stream handle) noexcept {
    return stream(device, std::shared_ptr<void>(std::shared_ptr<void>(), handle));
  }

  transfer upload(const void *host, uint64_t device, size_t len) const {
    return start(hostpin_upload, host, device, len);
  }

  transfer download(uint64_t device, void *host, size_t len) const {
    return start(hostpin_download, device, host, len);
  }

  transfer upload_parts(const void *host, size_t host_len, uint64_t device, size_t device_len,
                        const std::vector<hostpin_part> &parts) const {
    return start(hostpin_upload_parts, host, host_len, device, device_len, parts.data(),
                 parts.size());
  }

  transfer download_parts(uint64_t device, size_t device_len, void *host, size_t host_len,
                          const std::vector<hostpin_part> &parts) const {
    return start(hostpin_download_parts, device, device_len, host, host_len, parts.data(),
                 parts.size());
  }

  // Makes later work here wait for `copy`. The caller does not wait.
  void wait_for(const transfer &copy) const {
    if (copy.get()) check(hostpin_transfer_precede(copy.get(), device_.get(), get()));
  }

  // Keeps the block or region around `address`, once freed, until the work now here has ended.
  void keep(const void *address) const {
    check(hostpin_keep_until_stream(address, device_.get(), get()));
  }

  void synchronize() const { check(hostpin_stream_synchronize(device_.get(), get())); }
  hostpin_stream get() const noexcept { return handle_.get(); }

 private:
  stream(accelerator device, std::shared_ptr<void> handle) noexcept
      : device_(device), handle_(std::move(handle)) {}

  template <class Function, class... Arguments>
  transfer start(Function function, Arguments... arguments) const {
    hostpin_transfer *handle = nullptr;
    const hostpin_status status = function(device_.get(), get(), arguments..., &handle);
    transfer copy(handle);
    if (status != HOSTPIN_OK && handle) {
      throw transfer_in_doubt(error(status, hostpin_last_error()), std::move(copy));
    }
    check(status);
    return copy;
  }

  accelerator device_;
  std::shared_ptr<void> handle_;
};

// Memory on a device, for a program that has none of its own. It must outlive its copies.
class device_buffer {
 public:
  device_buffer(accelerator device, size_t len) : len_(len) {
    const auto address = detail::result<uint64_t>(hostpin_device_alloc, device.get(), len);
    address_ = {reinterpret_cast<void *>(address), freer{device.get()}};
  }

  uint64_t address() const noexcept { return reinterpret_cast<uint64_t>(address_.get()); }
  size_t size() const noexcept { return address_ ? len_ : 0; }

 private:
  struct freer {
    hostpin_accelerator *device;
    void operator()(void *address) const noexcept {
      hostpin_device_free(device, reinterpret_cast<uint64_t>(address));
    }
  };

  std::unique_ptr<void, freer> address_;
  size_t len_;
};

// A block, which goes back to its pool when this is destroyed.
class buffer {
 public:
  buffer() = default;
  // Takes over a block from hostpin_alloc.
  buffer(void *block, size_t len) noexcept : block_(block), len_(len) {}

  std::byte *data() const noexcept { return static_cast<std::byte *>(block_.get()); }
  size_t size() const noexcept { return block_ ? len_ : 0; }
  hostpin_state state() const {
    return detail::filled<hostpin_block_info>(hostpin_find, data()).state;
  }
  // Leaves the block for the caller to free.
  void *release() noexcept { return block_.release(); }

 private:
  detail::owner<void, hostpin_free> block_;
  size_t len_ = 0;
};

class region;

// A pool of pinned memory. Copies of it name the same pool, and its blocks may outlive them all.
class pool {
 public:
  // The device's default pool.
  explicit pool(accelerator device)
      : handle_(std::shared_ptr<void>(),
                detail::result<hostpin_pool *>(hostpin_default_pool, device.get())) {}

  // A separate pool.
  pool(accelerator device, const hostpin_pool_options &options)
      : handle_(detail::result<hostpin_pool *>(hostpin_pool_create, device.get(), &options),
                hostpin_pool_release) {}

  // A pool that cuts its blocks from `source`, whose memory stays until they have all gone.
  pool(const region &source, const hostpin_pool_options &options);

  buffer alloc(size_t len, const hostpin_alloc_options *options = nullptr) const {
    return buffer(detail::result<void *>(hostpin_alloc, get(), len, options), len);
  }

  void reserve(size_t len) const { check(hostpin_pool_reserve(get(), len)); }
  void trim() const { check(hostpin_pool_trim(get())); }
  hostpin_pool_stats stats() const {
    return detail::filled<hostpin_pool_stats>(hostpin_pool_get_stats, get());
  }
  hostpin_pool *get() const noexcept { return handle_.get(); }

 private:
  std::shared_ptr<hostpin_pool> handle_;
};

// Gives std::pmr containers pinned memory. Any one can free what another allocated.
class memory_resource final : public std::pmr::memory_resource {
 public:
  explicit memory_resource(pool source, const hostpin_alloc_options &options = {}) noexcept
      : pool_(std::move(source)), options_(options) {
    options_.size = sizeof options_;
  }

 private:
  void *do_allocate(size_t len, size_t align) override {
    hostpin_alloc_options options = options_;
    if (align > options.align) options.align = align;
    try {
      return pool_.alloc(len, &options).release();
    } catch (const error &cause) {
      throw bad_alloc(cause);
    }
  }

  void do_deallocate(void *block, size_t, size_t) override { hostpin_free(block); }

  bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override {
#ifdef __cpp_rtti
    return dynamic_cast<const memory_resource *>(&other) != nullptr;
#else
    return this == &other;
#endif
  }

  pool pool_;
  hostpin_alloc_options options_;
};

// The caller's own memory, pinned until this is destroyed. No copy may then be using it.
class registration {
 public:
  registration(accelerator device, const void *start, size_t len,
               const hostpin_pin_options *options = nullptr)
      : state_(detail::result<hostpin_state>(hostpin_register_host_memory, device.get(), start, len,
                                             options)),
        start_(start, unpinner{device.get()}) {}

  hostpin_state state() const noexcept { return state_; }

  // Unregisters now, and throws where the destructor could not. It may then be called again.
  void close() {
    if (start_) check(hostpin_unregister_host_memory(start_.get_deleter().device, start_.get()));
    (void)start_.release();
  }

 private:
  struct unpinner {
    hostpin_accelerator *device;
    void operator()(const void *start) const noexcept {
      hostpin_unregister_host_memory(device, start);
    }
  };

  hostpin_state state_;
  std::unique_ptr<const void, unpinner> start_;
};

// A large, shared or file-backed range. Destroying it does not wait: it goes once nothing uses it.
class region {
 public:
  region(accelerator device, const hostpin_backing &backing,
         const hostpin_pin_options *options = nullptr)
      : handle_(detail::result<hostpin_region *>(hostpin_region_create, device.get(), &backing,
                                                 options)),
        info_(detail::filled<hostpin_region_info>(hostpin_region_get_info, get())) {}

  std::byte *data() const noexcept {
    return handle_ ? static_cast<std::byte *>(info_.start) : nullptr;
  }
  size_t size() const noexcept { return handle_ ? now().len : 0; }
  int fd() const noexcept { return handle_ ? info_.fd : -1; }
  hostpin_state state() const noexcept { return handle_ ? now().state : HOSTPIN_STATE_PAGEABLE; }
  size_t ready_bytes() const noexcept { return handle_ ? now().ready_bytes : 0; }

  // Waits until no more is being pinned, and says whether all was pinned that was to be.
  bool wait_ready() const { return detail::result<bool>(hostpin_region_wait_ready, get()); }
  void grow(size_t new_len) const { check(hostpin_region_grow(get(), new_len)); }

  std::vector<hostpin_chunk> chunks(accelerator device) const {
    std::vector<hostpin_chunk> all(
        detail::result<size_t>(hostpin_region_chunks, get(), device.get(), nullptr, size_t{0}));
    detail::result<size_t>(hostpin_region_chunks, get(), device.get(), all.data(), all.size());
    return all;
  }

  // Unpins and frees it now. After it has thrown, it may be called again.
  void close() {
    if (handle_) check(hostpin_region_close(get()));
    (void)handle_.release();
  }

  hostpin_region *get() const noexcept { return handle_.get(); }

 private:
  // A forked child cannot ask, and gets the facts from when the region was made.
  hostpin_region_info now() const noexcept {
    hostpin_region_info info = info_;
    return hostpin_region_get_info(get(), &info) == HOSTPIN_OK ? info : info_;
  }

  detail::owner<hostpin_region, hostpin_region_release> handle_;
  hostpin_region_info info_;
};

inline pool::pool(const region &source, const hostpin_pool_options &options)
    : handle_(detail::result<hostpin_pool *>(hostpin_pool_create_over, source.get(), &options),
              hostpin_pool_release) {}

}  // namespace hostpin

#endif  // HOSTPIN_HPP
