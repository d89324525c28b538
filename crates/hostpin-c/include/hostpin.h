/* hostpin: pinned host memory for any accelerator.
 *
 * - A call returns HOSTPIN_OK or an error, which hostpin_last_error() then explains.
 * - A pointer may be NULL only where its function says so. Any other is an error.
 * - Every function may be called from any thread. A callback must not throw or longjmp.
 * - A struct that begins with `size` starts as HOSTPIN_INIT(type), in which zero is each field's
 *   default. It only ever grows at its end, so programs and libraries of any age work together.
 * - Lengths and offsets are in bytes. Text is UTF-8.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */

#ifndef HOSTPIN_H
#define HOSTPIN_H

/* Generated. To update it: HOSTPIN_WRITE_HEADER=1 cargo test -p hostpin-c the_header_is_current */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A struct of zeros that knows its size: hostpin_stats stats = HOSTPIN_INIT(hostpin_stats); */
#ifdef __cplusplus
#define HOSTPIN_INIT(type) ([] { type hostpin_ = {}; hostpin_.size = sizeof hostpin_; return hostpin_; }())
#else
#define HOSTPIN_INIT(type) { .size = sizeof(type) }
#endif

// The version of the binary interface, which is also that of the soname. Additions do not change it.
#define HOSTPIN_ABI_VERSION 1

// One device of one driver. It stays open until the process ends, and is never released.
typedef struct hostpin_accelerator hostpin_accelerator;

// A pool of pinned memory. All pools share the process's budget.
typedef struct hostpin_pool hostpin_pool;

// A range that is pinned outside the pools. End its handle with `hostpin_region_close` or
// `hostpin_region_release`.
typedef struct hostpin_region hostpin_region;

// A copy that may not have ended. End its handle with `hostpin_transfer_wait` or
// `hostpin_transfer_release`.
typedef struct hostpin_transfer hostpin_transfer;

// `HOSTPIN_OK`, or what went wrong. A later library may add errors.
typedef int32_t hostpin_status;

// The facts about a device. Its text lasts as long as the process.
typedef struct hostpin_accelerator_info {
  // The size of this struct.
  size_t size;
  // The driver's name, such as `cuda`.
  const char *driver;
  // The product's name.
  const char *name;
  // The device's number among the driver's.
  uint64_t ordinal;
  // The device's memory, or 0 if that is not known.
  uint64_t total_memory;
  // The most that could be pinned through it: the budget, or `RLIMIT_MEMLOCK` if that binds.
  uint64_t pin_limit;
  // What it offers, as the `ACCELERATOR_CAPABILITY_*` bits of `accelerator.h`.
  uint64_t capabilities;
  // Its PCI address, such as `0000:3b:00.0`, or empty if that is not known.
  const char *pci_id;
} hostpin_accelerator_info;

// Told, on the pinning thread and every few MiB, how far the work has come. Returning `false`
// undoes it all. A background region keeps what it has pinned. A region that is pinned in the
// background or grows calls it later too, even after `hostpin_region_release`. So keep its context
// until `hostpin_region_close` succeeds, or `hostpin_region_wait_ready` returns after the last growth.
typedef bool (*hostpin_progress_callback)(void *context,
                                          size_t total,
                                          size_t faulted_in,
                                          size_t registered);

// What happens when memory cannot be pinned.
typedef uint32_t hostpin_policy;

// A label under which memory is counted in the statistics. 0 is `untagged`.
typedef uint32_t hostpin_tag;

// A yes or no that may be left open.
typedef uint32_t hostpin_switch;

// Some of a region's bytes. This struct will never grow.
typedef struct hostpin_range {
  // Where they begin in the region.
  size_t offset;
  // How many they are.
  size_t len;
} hostpin_range;

// How a region or a registration is pinned.
typedef struct hostpin_pin_options {
  // The size of this struct.
  size_t size;
  // Registers at most this much in a call. Only hostpin's copies may cross a chunk's border.
  size_t chunk;
  // Puts chunk borders only at multiples of this from the start.
  size_t record;
  // Where new memory goes: `device`, `off`, `interleave`, or a NUMA node's number.
  const char *numa;
  // Follows the work, and may cancel it.
  hostpin_progress_callback progress;
  // What `progress` is given.
  void *progress_context;
  // What happens if it cannot be pinned.
  hostpin_policy policy;
  // What it is counted under.
  hostpin_tag tag;
  // Gives each chunk a device address. A failure to pin is then an error under any policy.
  hostpin_switch mapped;
  // Says that the device only reads it.
  hostpin_switch read_only;
  // Asks for transparent huge pages.
  hostpin_switch huge_pages;
  // Makes a forked child see zeros in place of new private memory.
  hostpin_switch wipe_on_fork;
  // Makes a forked child share new memory that a device's driver pins, so that forking copies
  // nothing.
  hostpin_switch share_on_fork;
  // Leaves new memory out of core dumps.
  hostpin_switch dont_dump;
  // Takes an anonymous region from the vendor's pinned allocator, whatever the setting says.
  hostpin_switch vendor_alloc;
  // Returns a new region as soon as it is charged, and pins it from the front on another thread.
  hostpin_switch background;
  // Keeps addresses for a new region to grow to this length.
  size_t max_size;
  // Takes an anonymous or memfd region from the kernel's reserve of huge pages of this size.
  size_t huge_page_size;
  // Pins only these parts of a new region. Copies elsewhere in it are staged.
  const struct hostpin_range *only;
  // How many parts `only` has.
  size_t only_count;
} hostpin_pin_options;

// Whether memory is pinned, and by whom. It is never reported better than it is.
typedef uint32_t hostpin_state;

// How one block is allocated.
typedef struct hostpin_alloc_options {
  // The size of this struct.
  size_t size;
  // A power of two that its address is a multiple of. Any block's is a multiple of 64.
  size_t align;
  // Fills it with zeros. Otherwise it holds whatever its last user left.
  hostpin_switch zeroed;
  // What it is counted under.
  hostpin_tag tag;
  // What happens if it cannot be pinned.
  hostpin_policy policy;
  // At a limit, how many milliseconds to wait for memory before the policy decides.
  uint32_t wait_ms;
} hostpin_alloc_options;

// Why memory is pageable.
typedef uint32_t hostpin_reason;

// A block that has not been freed.
typedef struct hostpin_block_info {
  // The size of this struct.
  size_t size;
  // The address that `hostpin_alloc` gave.
  void *start;
  // The length that was asked for.
  size_t len;
  // Whether it is pinned.
  hostpin_state state;
  // If not, why.
  hostpin_reason reason;
} hostpin_block_info;

// A live stream of the device: the vendor's own handle, such as a `cudaStream_t`, with NULL for
// its default stream; or one from `hostpin_stream_create`.
typedef void *hostpin_stream;

// Says whether some work has ended, and `false` if it cannot tell. It must not block, and may call
// hostpin. Any thread that allocates, trims or reads statistics may call it.
typedef bool (*hostpin_fence_callback)(void *context);

// Told, on any thread, that hostpin has done with `context`. It is called once, even if the call
// that took it fails, but not in a forked child or once the process is exiting.
typedef void (*hostpin_release_callback)(void *context);

// How much a message matters.
typedef uint32_t hostpin_log_level;

// Given each message, which lasts only for the call, on any thread and perhaps on several at
// once. It must not call hostpin.
typedef void (*hostpin_log_callback)(void *context, hostpin_log_level level, const char *message);

// How a separate pool behaves.
typedef struct hostpin_pool_options {
  // The size of this struct.
  size_t size;
  // Its name in the statistics.
  const char *name;
  // Where its memory goes: `device`, `off`, `interleave`, or a NUMA node's number.
  const char *numa;
  // A longer block is released when it is freed, instead of being kept for reuse.
  uint64_t max_cached;
  // What happens when it cannot pin.
  hostpin_policy policy;
  // Asks for transparent huge pages.
  hostpin_switch huge_pages;
  // Makes a forked child see zeros in place of its memory, which keeps forking cheap.
  hostpin_switch wipe_on_fork;
  // Takes its memory from the vendor's pinned allocator, where there is one.
  hostpin_switch vendor_alloc;
  // The most that it has pinned at once, or 0 for no cap but the budget.
  uint64_t max_pinned;
  // Makes a forked child share the memory that a device's driver pins, so that forking copies
  // nothing.
  hostpin_switch share_on_fork;
  // Must be 0.
  uint32_t reserved;
} hostpin_pool_options;

// What a region is made of. New memory holds zeros.
typedef uint32_t hostpin_backing_kind;

// A region's memory. Its kind says which other fields count.
typedef struct hostpin_backing {
  // The size of this struct.
  size_t size;
  // What it is made of.
  hostpin_backing_kind kind;
  // For a file: allows writes, which reach it.
  hostpin_switch writable;
  // How much to map.
  size_t len;
  // The name of shared memory, or the path of a file.
  const char *name;
  // An open file.
  int64_t fd;
} hostpin_backing;

// The facts about a region.
typedef struct hostpin_region_info {
  // The size of this struct.
  size_t size;
  // Its first address.
  void *start;
  // Its length.
  size_t len;
  // Whether it is pinned. If not, its copies are staged.
  hostpin_state state;
  // Why it is pageable.
  hostpin_reason reason;
  // The file or shared memory behind it, which stays the region's, or -1.
  int32_t fd;
  // 1 if it may be written, and otherwise 0.
  uint32_t writable;
  // How many of its bytes are pinned so far, from the front.
  size_t ready_bytes;
} hostpin_region_info;

// One of a region's registrations. This struct will never grow.
typedef struct hostpin_chunk {
  // Where it begins in the region.
  size_t offset;
  // How long it is.
  size_t len;
  // Its first address for the device's kernels, or 0 unless the region is mapped.
  uint64_t device_address;
} hostpin_chunk;

// A number of bytes, now and at its highest. This struct will never grow.
typedef struct hostpin_gauge {
  // Now.
  uint64_t current;
  // The highest since the start or `hostpin_reset_peaks`.
  uint64_t peak;
} hostpin_gauge;

// The whole process's figures, over all drivers.
typedef struct hostpin_stats {
  // The size of this struct.
  size_t size;
  // The most that this process may pin.
  uint64_t budget_bytes;
  // How much of the budget is used.
  uint64_t charged_bytes;
  // Every pinned byte, in whole pages.
  struct hostpin_gauge pinned;
  // Memory that was not pinned, in pools or not.
  uint64_t pageable_bytes;
  // How many times memory was left pageable.
  uint64_t pageable_count;
  // The bytes of all successful calls to register, added up.
  uint64_t registered_bytes;
  // Calls to a driver to register that succeeded.
  uint64_t register_calls;
  // Time spent in calls to register.
  double register_seconds;
  // Calls to a driver to unregister that succeeded.
  uint64_t unregister_calls;
  // Time spent in calls to unregister.
  double unregister_seconds;
  // Calls of either kind that failed.
  uint64_t failed_calls;
  // Memory that was freed but could not be unregistered. `hostpin_trim` tries again.
  uint64_t stuck_bytes;
} hostpin_stats;

// One pool's figures. With several threads, a peak other than that of `held` may be off by what
// their caches hold.
typedef struct hostpin_pool_stats {
  // The size of this struct.
  size_t size;
  // What live blocks asked for.
  struct hostpin_gauge requested;
  // All that the pool has mapped, pinned or pageable.
  struct hostpin_gauge held;
  // Pinned, and free to be handed out.
  struct hostpin_gauge idle;
  // Freed, but still in use by copies or registrations.
  struct hostpin_gauge awaiting_fences;
  // The part of `held` that is pageable.
  struct hostpin_gauge pageable;
  // Blocks handed out.
  uint64_t allocations;
  // Blocks freed.
  uint64_t frees;
  // Slabs pinned.
  uint64_t slabs_pinned;
  // Slabs given up.
  uint64_t slabs_released;
} hostpin_pool_stats;

// One block of a batched copy. This struct will never grow.
typedef struct hostpin_part {
  // Where it begins in the host's memory.
  size_t host_offset;
  // Where it begins in the device's memory.
  size_t device_offset;
  // How long it is.
  size_t len;
} hostpin_part;

// Every function, without its prefix, for code that is handed hostpin instead of linking it.
//
// The table only ever grows at its end. A member exists if it lies within `size`.
typedef struct hostpin_api {
  // The size of this struct in the library that made it.
  size_t size;
  uint32_t (*abi_version)(void);
  const char *(*version)(void);
  const char *(*last_error)(void);
  hostpin_status (*accelerator_auto)(struct hostpin_accelerator **accelerator);
  hostpin_status (*accelerator_open)(const char *name, struct hostpin_accelerator **accelerator);
  hostpin_status (*accelerator_get_info)(struct hostpin_accelerator *accelerator,
                                         struct hostpin_accelerator_info *info);
  hostpin_status (*drivers)(char *text, size_t capacity, size_t *len);
  hostpin_status (*device_count)(const char *driver, size_t *count);
  hostpin_status (*register_host_memory)(struct hostpin_accelerator *accelerator,
                                         const void *start,
                                         size_t len,
                                         const struct hostpin_pin_options *options,
                                         hostpin_state *state);
  hostpin_status (*unregister_host_memory)(struct hostpin_accelerator *accelerator,
                                           const void *start);
  hostpin_status (*query)(struct hostpin_accelerator *accelerator,
                          const void *address,
                          hostpin_state *state);
  hostpin_status (*configure)(const char *text);
  hostpin_status (*config)(char *text, size_t capacity, size_t *len);
  hostpin_status (*set_log_callback)(hostpin_log_callback callback,
                                     void *context,
                                     hostpin_log_level level);
  hostpin_status (*tag_named)(const char *name, hostpin_tag *tag);
  hostpin_status (*default_pool)(struct hostpin_accelerator *accelerator, struct hostpin_pool **pool);
  hostpin_status (*pool_create)(struct hostpin_accelerator *accelerator,
                                const struct hostpin_pool_options *options,
                                struct hostpin_pool **pool);
  hostpin_status (*pool_release)(struct hostpin_pool *pool);
  hostpin_status (*pool_reserve)(struct hostpin_pool *pool, size_t len);
  hostpin_status (*pool_trim)(struct hostpin_pool *pool);
  hostpin_status (*alloc)(struct hostpin_pool *pool,
                          size_t len,
                          const struct hostpin_alloc_options *options,
                          void **block);
  hostpin_status (*free)(void *block);
  bool (*owns)(const void *address);
  hostpin_status (*find)(const void *address, struct hostpin_block_info *info);
  hostpin_status (*keep_until_stream)(const void *address,
                                      struct hostpin_accelerator *accelerator,
                                      hostpin_stream stream);
  hostpin_status (*keep_until)(const void *address,
                               hostpin_fence_callback has_passed,
                               void *context,
                               hostpin_release_callback release);
  hostpin_status (*release_captured)(void);
  hostpin_status (*region_create)(struct hostpin_accelerator *accelerator,
                                  const struct hostpin_backing *backing,
                                  const struct hostpin_pin_options *options,
                                  struct hostpin_region **region);
  hostpin_status (*region_register)(struct hostpin_accelerator *accelerator,
                                    void *start,
                                    size_t len,
                                    const struct hostpin_pin_options *options,
                                    void *context,
                                    hostpin_release_callback release,
                                    struct hostpin_region **region);
  hostpin_status (*region_get_info)(struct hostpin_region *region, struct hostpin_region_info *info);
  hostpin_status (*region_chunks)(struct hostpin_region *region,
                                  struct hostpin_accelerator *accelerator,
                                  struct hostpin_chunk *chunks,
                                  size_t capacity,
                                  size_t *count);
  hostpin_status (*region_close)(struct hostpin_region *region);
  hostpin_status (*region_release)(struct hostpin_region *region);
  hostpin_status (*unlink_shared)(const char *name);
  hostpin_status (*stream_create)(struct hostpin_accelerator *accelerator, hostpin_stream *stream);
  hostpin_status (*stream_release)(struct hostpin_accelerator *accelerator, hostpin_stream stream);
  hostpin_status (*stream_synchronize)(struct hostpin_accelerator *accelerator,
                                       hostpin_stream stream);
  hostpin_status (*device_alloc)(struct hostpin_accelerator *accelerator,
                                 size_t len,
                                 uint64_t *address);
  hostpin_status (*device_free)(struct hostpin_accelerator *accelerator, uint64_t address);
  hostpin_status (*upload)(struct hostpin_accelerator *accelerator,
                           hostpin_stream stream,
                           const void *host,
                           uint64_t device,
                           size_t len,
                           struct hostpin_transfer **transfer);
  hostpin_status (*download)(struct hostpin_accelerator *accelerator,
                             hostpin_stream stream,
                             uint64_t device,
                             void *host,
                             size_t len,
                             struct hostpin_transfer **transfer);
  hostpin_status (*upload_parts)(struct hostpin_accelerator *accelerator,
                                 hostpin_stream stream,
                                 const void *host,
                                 size_t host_len,
                                 uint64_t device,
                                 size_t device_len,
                                 const struct hostpin_part *parts,
                                 size_t count,
                                 struct hostpin_transfer **transfer);
  hostpin_status (*download_parts)(struct hostpin_accelerator *accelerator,
                                   hostpin_stream stream,
                                   uint64_t device,
                                   size_t device_len,
                                   void *host,
                                   size_t host_len,
                                   const struct hostpin_part *parts,
                                   size_t count,
                                   struct hostpin_transfer **transfer);
  hostpin_status (*transfer_is_done)(struct hostpin_transfer *transfer, bool *done);
  hostpin_status (*transfer_precede)(struct hostpin_transfer *transfer,
                                     struct hostpin_accelerator *accelerator,
                                     hostpin_stream stream);
  hostpin_status (*transfer_wait)(struct hostpin_transfer *transfer);
  hostpin_status (*transfer_release)(struct hostpin_transfer *transfer);
  hostpin_status (*get_stats)(struct hostpin_stats *stats);
  hostpin_status (*pool_get_stats)(struct hostpin_pool *pool, struct hostpin_pool_stats *stats);
  hostpin_status (*stats_json)(char *text, size_t capacity, size_t *len);
  hostpin_status (*reset_peaks)(void);
  hostpin_status (*trim)(void);
  hostpin_status (*fence_at_free)(const void *address,
                                  struct hostpin_accelerator *accelerator,
                                  hostpin_stream stream);
  hostpin_status (*pool_create_over)(struct hostpin_region *region,
                                     const struct hostpin_pool_options *options,
                                     struct hostpin_pool **pool);
  hostpin_status (*node_stats_json)(char *text, size_t capacity, size_t *len);
  hostpin_status (*region_wait_ready)(struct hostpin_region *region, bool *all_pinned);
  hostpin_status (*region_grow)(struct hostpin_region *region, size_t new_len);
  hostpin_status (*pool_shrink)(struct hostpin_pool *pool);
} hostpin_api;

// Not pinned.
#define HOSTPIN_STATE_PAGEABLE 0

// The device's driver knows the pages, so copies are asynchronous and at full speed.
#define HOSTPIN_STATE_REGISTERED 1

// Resident through `mlock` alone, which is what a machine with no accelerator offers.
#define HOSTPIN_STATE_LOCKED 2

// Someone else registered it. hostpin neither charges nor unregisters it, and it may vanish.
#define HOSTPIN_STATE_FOREIGN 3

// It is pinned.
#define HOSTPIN_REASON_NONE 0

// The budget had no room.
#define HOSTPIN_REASON_BUDGET 1

// `RLIMIT_MEMLOCK` had no room.
#define HOSTPIN_REASON_MEMLOCK 2

// The driver refused.
#define HOSTPIN_REASON_DRIVER 3

// Pinning was not asked for.
#define HOSTPIN_REASON_POLICY 4

// It has no bytes.
#define HOSTPIN_REASON_EMPTY 5

// It is managed memory, which the vendor moves as it sees fit.
#define HOSTPIN_REASON_MANAGED 6

// It is a region of which only a part is pinned: so far, or as was asked.
#define HOSTPIN_REASON_PARTIAL 7

// Something is lost.
#define HOSTPIN_LOG_ERROR 1

// Something is worse than was asked for, such as memory that could not be pinned.
#define HOSTPIN_LOG_WARN 2

// A choice that hostpin made.
#define HOSTPIN_LOG_INFO 3

// Detail for finding a fault.
#define HOSTPIN_LOG_DEBUG 4

// Everything.
#define HOSTPIN_LOG_TRACE 5

// Whatever the pool or the settings say.
#define HOSTPIN_POLICY_DEFAULT 0

// The call fails.
#define HOSTPIN_POLICY_REQUIRE 1

// The memory is pageable. This is counted, and draws one warning.
#define HOSTPIN_POLICY_PREFER 2

// Nothing is pinned, even where it could be.
#define HOSTPIN_POLICY_NEVER 3

// Whatever the setting of that name says, or else no.
#define HOSTPIN_DEFAULT 0

// Yes. It equals `true`.
#define HOSTPIN_ON 1

// No.
#define HOSTPIN_OFF 2

// `len` bytes of private memory.
#define HOSTPIN_BACKING_ANONYMOUS 0

// `len` bytes from the kernel's reserve of huge pages, or anonymous memory if that is too small.
#define HOSTPIN_BACKING_HUGE_PAGES 1

// `len` bytes of shared memory with no name, which other processes reach through its descriptor.
#define HOSTPIN_BACKING_MEMFD 2

// `len` bytes of the POSIX shared memory called `name`, which the first process creates. It
// outlives them all, until `hostpin_unlink_shared`.
#define HOSTPIN_BACKING_SHARED 3

// The whole of the file at the path `name`, which must not be shortened meanwhile.
#define HOSTPIN_BACKING_FILE 4

// The whole of the open file `fd`, which stays the caller's. It is writable if `fd` is.
#define HOSTPIN_BACKING_FD 5

// The same as `HOSTPIN_BACKING_SHARED`, but it is freed once its last user has gone. If that one
// was killed, the next process of the same user to open any shared memory frees it.
#define HOSTPIN_BACKING_TRANSIENT 6

// The call succeeded.
#define HOSTPIN_OK 0

// An argument makes no sense: a null pointer, a size that overflows, a part out of bounds.
#define HOSTPIN_ERROR_INVALID_INPUT 1

// A setting, or a variable of the environment, is unknown or malformed.
#define HOSTPIN_ERROR_INVALID_SETTING 2

// No driver has that name.
#define HOSTPIN_ERROR_UNKNOWN_DRIVER 3

// The driver exists, but it or the device cannot be used.
#define HOSTPIN_ERROR_UNAVAILABLE 4

// The driver, the device or this version of the library lacks what the call needs.
#define HOSTPIN_ERROR_UNSUPPORTED 5

// The budget for pinned memory has no room.
#define HOSTPIN_ERROR_OVER_BUDGET 6

// `RLIMIT_MEMLOCK` has no room.
#define HOSTPIN_ERROR_MEMLOCK_LIMIT 7

// The machine, the container, the address space or the device has no room.
#define HOSTPIN_ERROR_OUT_OF_MEMORY 8

// The range overlaps a registration that it cannot share.
#define HOSTPIN_ERROR_OVERLAP 9

// Nothing is registered at that address.
#define HOSTPIN_ERROR_NOT_REGISTERED 10

// Something else still uses it.
#define HOSTPIN_ERROR_IN_USE 11

// The driver failed. The message has the vendor's call and code.
#define HOSTPIN_ERROR_DRIVER 12

// A system call failed.
#define HOSTPIN_ERROR_OS 13

// The progress callback asked to stop.
#define HOSTPIN_ERROR_CANCELLED 14

// This process was forked from one that had opened a device.
#define HOSTPIN_ERROR_FORKED 15

// The process is exiting.
#define HOSTPIN_ERROR_EXITING 16

// The pointer or handle has been freed already, or was never hostpin's.
#define HOSTPIN_ERROR_NOT_FOUND 17

// A bug in hostpin, stopped before it reached the caller.
#define HOSTPIN_ERROR_INTERNAL 18

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens the device that `HOSTPIN_DRIVER` or `DS_ACCELERATOR` names, or else device 0 of the best
// driver that works here.
hostpin_status hostpin_accelerator_auto(struct hostpin_accelerator **accelerator);

// Opens the device called `NAME`, `NAME:NUMBER` or `NAME:PCI_ADDRESS`, in any letter case. It
// never falls back.
hostpin_status hostpin_accelerator_open(const char *name, struct hostpin_accelerator **accelerator);

// Fills `info` with the facts about a device.
hostpin_status hostpin_accelerator_get_info(struct hostpin_accelerator *accelerator,
                                            struct hostpin_accelerator_info *info);

// Lists the known drivers, best first and separated by commas, and starts none.
//
// As with `snprintf`, at most `capacity` bytes are written, the last a NUL, and `len` is the
// length of the whole. `text` may be NULL if `capacity` is 0.
hostpin_status hostpin_drivers(char *text, size_t capacity, size_t *len);

// Starts the driver called `driver`, and counts its devices without opening any.
hostpin_status hostpin_device_count(const char *driver, size_t *count);

// Pins the `len` bytes at `start`, which must stay mapped until they are unregistered.
// `options` and `state` may be NULL.
//
// A range inside one that hostpin has pinned shares it, and a partial overlap is an error. Every
// success is undone by one `hostpin_unregister_host_memory`, whatever state it gave.
hostpin_status hostpin_register_host_memory(struct hostpin_accelerator *accelerator,
                                            const void *start,
                                            size_t len,
                                            const struct hostpin_pin_options *options,
                                            hostpin_state *state);

// Undoes the latest registration that began at `start`, which no copy or kernel may still use.
// If the driver fails, the registration stands and the call may be repeated.
hostpin_status hostpin_unregister_host_memory(struct hostpin_accelerator *accelerator,
                                              const void *start);

// Says whether any address is pinned for a device, whoever pinned it. The address is never read.
hostpin_status hostpin_query(struct hostpin_accelerator *accelerator,
                             const void *address,
                             hostpin_state *state);

// Allocates a block of `len` bytes. `options` may be NULL. For 0 bytes it gives the smallest
// block, which is freed like any other.
hostpin_status hostpin_alloc(struct hostpin_pool *pool,
                             size_t len,
                             const struct hostpin_alloc_options *options,
                             void **block);

// Frees the block that starts at `block`, on any thread and without waiting. It is reused only
// once its fences have passed and hostpin's copies to and from it have ended.
hostpin_status hostpin_free(void *block);

// Whether `address` is anywhere inside a block. It is never read. In a forked child, none is.
bool hostpin_owns(const void *address);

// Describes the block that `address` is anywhere inside.
hostpin_status hostpin_find(const void *address, struct hostpin_block_info *info);

// Makes a stream that waits for no other. Where the vendor has handles, it is one of those.
hostpin_status hostpin_stream_create(struct hostpin_accelerator *accelerator,
                                     hostpin_stream *stream);

// Gives up a stream from `hostpin_stream_create`, without waiting. Its queued work still runs.
hostpin_status hostpin_stream_release(struct hostpin_accelerator *accelerator,
                                      hostpin_stream stream);

// Sleeps until the work now in `stream` has ended.
hostpin_status hostpin_stream_synchronize(struct hostpin_accelerator *accelerator,
                                          hostpin_stream stream);

// Allocates `len` bytes on the device, or for 0 its smallest allocation.
hostpin_status hostpin_device_alloc(struct hostpin_accelerator *accelerator,
                                    size_t len,
                                    uint64_t *address);

// Frees memory from `hostpin_device_alloc`, which no copy or kernel may still use.
hostpin_status hostpin_device_free(struct hostpin_accelerator *accelerator, uint64_t address);

// Keeps every block and region that `address` is anywhere inside from being reused or unpinned,
// once it is freed, until the work now in `stream` has ended.
//
// Call it just after queueing a copy or kernel of your own, on the same thread: the event is
// recorded at once, so a per-thread stream is this thread's. In a stream that is being captured
// into a graph, the memory is kept until `hostpin_release_captured`.
hostpin_status hostpin_keep_until_stream(const void *address,
                                         struct hostpin_accelerator *accelerator,
                                         hostpin_stream stream);

// As `hostpin_keep_until_stream`, until `has_passed` returns `true`. `context` and `release` may
// be NULL.
hostpin_status hostpin_keep_until(const void *address,
                                  hostpin_fence_callback has_passed,
                                  void *context,
                                  hostpin_release_callback release);

// Keeps the block that `address` is anywhere inside from being reused, once it is freed, until the
// work that is in `stream` at the time of the free has ended. The stream must live until then.
//
// It makes no driver call, so a framework may call it for every copy, or before it queues one. One
// event is recorded for each stream, on the thread that frees. Work that is captured into a graph
// is not covered. A stream that is being captured at the free gets its event afterwards, and must
// live until the block is no longer counted in `awaiting_fences`.
hostpin_status hostpin_fence_at_free(const void *address,
                                     struct hostpin_accelerator *accelerator,
                                     hostpin_stream stream);

// Lets go of all memory that is kept for captured graphs. No graph that was captured before this
// call may be running, or run again.
hostpin_status hostpin_release_captured(void);

// Sends messages of `level` and graver to `callback`, or nowhere if that is NULL. Once this has
// returned, the callback that it replaced is not running and is not called again.
//
// It fails where the program that holds hostpin, such as its Python package, takes the log itself.
hostpin_status hostpin_set_log_callback(hostpin_log_callback callback,
                                        void *context,
                                        hostpin_log_level level);

// Gives the tag called `name`, the same each time. A process may have 1024, of up to 256 bytes.
hostpin_status hostpin_tag_named(const char *name, hostpin_tag *tag);

// Gives the device's default pool, which is never released.
hostpin_status hostpin_default_pool(struct hostpin_accelerator *accelerator,
                                    struct hostpin_pool **pool);

// Makes a separate pool. `options` may be NULL.
hostpin_status hostpin_pool_create(struct hostpin_accelerator *accelerator,
                                   const struct hostpin_pool_options *options,
                                   struct hostpin_pool **pool);

// Makes a separate pool that cuts its blocks from `region`, each from within one chunk. It never
// grows: when it is full, allocating fails under any policy. `options` may be NULL. It gives
// the name, must not set `max_pinned`, and is otherwise ignored. The region's memory stays until the
// pool, its last block and their fences have gone.
hostpin_status hostpin_pool_create_over(struct hostpin_region *region,
                                        const struct hostpin_pool_options *options,
                                        struct hostpin_pool **pool);

// Gives up a separate pool, whose handle no other thread may be using. Its blocks stay valid, and
// their memory goes as they are freed.
hostpin_status hostpin_pool_release(struct hostpin_pool *pool);

// Pins `len` more bytes now, so that later allocations need no driver call.
hostpin_status hostpin_pool_reserve(struct hostpin_pool *pool, size_t len);

// Gives back this pool's idle memory, as `hostpin_trim` does for all.
hostpin_status hostpin_pool_trim(struct hostpin_pool *pool);

// Gives back this pool's idle memory, except what has been reserved.
hostpin_status hostpin_pool_shrink(struct hostpin_pool *pool);

// Maps `backing`, faults it in on several threads, and pins it. `options` may be NULL. If that
// fails, nothing stays pinned.
hostpin_status hostpin_region_create(struct hostpin_accelerator *accelerator,
                                     const struct hostpin_backing *backing,
                                     const struct hostpin_pin_options *options,
                                     struct hostpin_region **region);

// Pins the caller's `len` bytes at `start` as a region. They must stay mapped until `release` is
// called or `hostpin_region_close` succeeds. `options`, `context` and `release` may be NULL.
hostpin_status hostpin_region_register(struct hostpin_accelerator *accelerator,
                                       void *start,
                                       size_t len,
                                       const struct hostpin_pin_options *options,
                                       void *context,
                                       hostpin_release_callback release,
                                       struct hostpin_region **region);

// Fills `info` with the facts about a region.
hostpin_status hostpin_region_get_info(struct hostpin_region *region,
                                       struct hostpin_region_info *info);

// Waits until no more of a region is being pinned. It fails after a cancellation, or a failure that
// the policy does not allow; the region's bytes and copies work all the same. `all_pinned`, which
// may be NULL, is told whether all was pinned that was to be.
hostpin_status hostpin_region_wait_ready(struct hostpin_region *region, bool *all_pinned);

// Makes a region `new_len` bytes long, up to its `max_size`, without moving it. The new bytes are
// pinned as the first were. After an error the region is as it was.
hostpin_status hostpin_region_grow(struct hostpin_region *region, size_t new_len);

// Lists a region's registrations in order, with the addresses that `accelerator`, any device of
// its driver, uses. At most `capacity` are written, and `count` is how many there are. `chunks`
// may be NULL if `capacity` is 0. A copy that hostpin does not make must stay within one.
hostpin_status hostpin_region_chunks(struct hostpin_region *region,
                                     struct hostpin_accelerator *accelerator,
                                     struct hostpin_chunk *chunks,
                                     size_t capacity,
                                     size_t *count);

// Unpins and frees a region now, and ends the handle. If it is still in use or the driver fails,
// the region stands and the call may be repeated.
hostpin_status hostpin_region_close(struct hostpin_region *region);

// Ends the handle without waiting. The region goes once its fences have passed and hostpin's
// copies to and from it have ended.
hostpin_status hostpin_region_release(struct hostpin_region *region);

// Removes the name of POSIX shared memory. Regions that have it mapped keep it.
hostpin_status hostpin_unlink_shared(const char *name);

// Changes the settings that `text` names, as in `HOSTPIN_CONF`: `pin:require,budget:2GiB`. If any
// is unknown or malformed, none changes.
hostpin_status hostpin_configure(const char *text);

// Writes every setting in force, in the form that `hostpin_configure` reads. The arguments are as
// for `hostpin_drivers`.
hostpin_status hostpin_config(char *text, size_t capacity, size_t *len);

// Fills `stats` with the whole process's figures.
hostpin_status hostpin_get_stats(struct hostpin_stats *stats);

// Fills `stats` with one pool's figures.
hostpin_status hostpin_pool_get_stats(struct hostpin_pool *pool, struct hostpin_pool_stats *stats);

// Writes every figure as one JSON object, by driver, pool, tag and reason. The arguments are as
// for `hostpin_drivers`.
hostpin_status hostpin_stats_json(char *text, size_t capacity, size_t *len);

// Writes what all of the user's processes on this machine have pinned, as `hostpin ps --json`
// does. The arguments are as for `hostpin_drivers`.
hostpin_status hostpin_node_stats_json(char *text, size_t capacity, size_t *len);

// Sets every peak to its current value.
hostpin_status hostpin_reset_peaks(void);

// Returns to the system all the memory that hostpin holds and nobody uses. Where unregistering
// waits for the device's streams, it waits for at most a second, and the release goes on behind it.
hostpin_status hostpin_trim(void);

// What this thread's latest failed call tried, why it failed and what to do. It is never NULL,
// and stands until this thread's next failure or its end.
const char *hostpin_last_error(void);

// The table of every other function. It lasts as long as the process.
const struct hostpin_api *hostpin_get_api(void);

// The library's `HOSTPIN_ABI_VERSION`.
uint32_t hostpin_abi_version(void);

// The library's release, such as `1.2.3`.
const char *hostpin_version(void);

// Queues a copy of `len` bytes from `host` to the address `device`.
//
// Pinned memory is copied asynchronously. Other memory is staged through a ring of pinned
// buffers, and the call returns once it has been read. A block or region may be freed at once;
// anything else must last until the copy has ended.
//
// `transfer` may be NULL, for a caller that follows the stream itself. After a failure nothing is
// left running, and `*transfer` is NULL, unless the driver could not confirm that: then it is a
// handle with which to wait again.
hostpin_status hostpin_upload(struct hostpin_accelerator *accelerator,
                              hostpin_stream stream,
                              const void *host,
                              uint64_t device,
                              size_t len,
                              struct hostpin_transfer **transfer);

// As `hostpin_upload`, the other way. A staged download returns once it has ended.
hostpin_status hostpin_download(struct hostpin_accelerator *accelerator,
                                hostpin_stream stream,
                                uint64_t device,
                                void *host,
                                size_t len,
                                struct hostpin_transfer **transfer);

// As `hostpin_upload`, for `count` parts of the two ranges, in no order among themselves.
// Neighbours are merged, and the vendor's batch call is used where there is one. If a part is out
// of bounds, or two write the same byte, nothing is copied.
hostpin_status hostpin_upload_parts(struct hostpin_accelerator *accelerator,
                                    hostpin_stream stream,
                                    const void *host,
                                    size_t host_len,
                                    uint64_t device,
                                    size_t device_len,
                                    const struct hostpin_part *parts,
                                    size_t count,
                                    struct hostpin_transfer **transfer);

// As `hostpin_upload_parts`, the other way.
hostpin_status hostpin_download_parts(struct hostpin_accelerator *accelerator,
                                      hostpin_stream stream,
                                      uint64_t device,
                                      size_t device_len,
                                      void *host,
                                      size_t host_len,
                                      const struct hostpin_part *parts,
                                      size_t count,
                                      struct hostpin_transfer **transfer);

// Says whether the copy has ended. It does not block, and the handle stays.
hostpin_status hostpin_transfer_is_done(struct hostpin_transfer *transfer, bool *done);

// Makes later work in `stream`, of the same device, wait for the copy. The caller does not wait.
hostpin_status hostpin_transfer_precede(struct hostpin_transfer *transfer,
                                        struct hostpin_accelerator *accelerator,
                                        hostpin_stream stream);

// Sleeps until the copy has ended, and ends the handle. If the driver cannot tell, the handle
// stays, and the call may be repeated while the copy's stream lives.
hostpin_status hostpin_transfer_wait(struct hostpin_transfer *transfer);

// Ends the handle without waiting. The copy goes on.
hostpin_status hostpin_transfer_release(struct hostpin_transfer *transfer);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* HOSTPIN_H */
