/* The plugin ABI of hostpin, version 1. SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * A plugin is a file libaccelerator_NAME.so that defines ACCELERATOR_ENTRY(NAME). These rules keep
 * old plugins working for ever:
 *
 * - Every struct begins with its size, and grows only at the end. Whoever allocates a struct sets
 *   its size and zeroes the rest; the other side touches nothing past that size. A field that is
 *   absent means what zero means.
 * - A function returns ACCELERATOR_OK, or an ACCELERATOR_ERROR_* after filling in as much of
 *   `error` as it can. A call that fails has no effect. A null function is unsupported.
 * - Text is UTF-8, ends with a zero byte, and is cut to fit. No allocation changes hands.
 * - Any function may be called from any thread, concurrently. None may unwind.
 * - The caller has validated every argument, and calls only what the device claims.
 *
 * Each function means what the method of its name in the Rust trait `Driver` means.
 */
#ifndef ACCELERATOR_H
#define ACCELERATOR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ACCELERATOR_ABI_VERSION 1
/* Above every driver that hostpin ships. */
#define ACCELERATOR_DEFAULT_PRIORITY 1000

/* Statuses. */
#define ACCELERATOR_OK 0
#define ACCELERATOR_ERROR_OTHER 1
#define ACCELERATOR_ERROR_ABSENT 2      /* The vendor's library is not installed. */
#define ACCELERATOR_ERROR_UNAVAILABLE 3 /* It is installed, but unusable. */
#define ACCELERATOR_ERROR_NO_DEVICE 4
#define ACCELERATOR_ERROR_UNSUPPORTED 5
#define ACCELERATOR_ERROR_INVALID_VALUE 6
#define ACCELERATOR_ERROR_OUT_OF_MEMORY 7 /* Memory, or a limit on it, ran out. */
#define ACCELERATOR_ERROR_ALREADY_REGISTERED 8
#define ACCELERATOR_ERROR_NOT_REGISTERED 9
#define ACCELERATOR_ERROR_NOT_PERMITTED 10
#define ACCELERATOR_ERROR_CAPTURING 11     /* Forbidden while a graph is being captured. */
#define ACCELERATOR_ERROR_DEVICE_LOST 12   /* For the rest of the process's life. */
#define ACCELERATOR_ERROR_SHUTTING_DOWN 13 /* The process is ending. */
#define ACCELERATOR_ERROR_PANICKED 14      /* A panic or an exception was stopped at the ABI. */

/* What a device offers. The contract suite tests each capability that is claimed. */
#define ACCELERATOR_CAPABILITY_REGISTER (UINT64_C(1) << 0)
#define ACCELERATOR_CAPABILITY_READ_ONLY (UINT64_C(1) << 1)        /* Can register read-only pages. */
#define ACCELERATOR_CAPABILITY_QUERY (UINT64_C(1) << 2)            /* is_registered */
#define ACCELERATOR_CAPABILITY_DEVICE_POINTERS (UINT64_C(1) << 3)  /* device_pointer */
#define ACCELERATOR_CAPABILITY_HOST_ALLOC (UINT64_C(1) << 4)       /* alloc_host, free_host */
#define ACCELERATOR_CAPABILITY_DEVICE_MEMORY (UINT64_C(1) << 5)    /* alloc_device, free_device */
#define ACCELERATOR_CAPABILITY_RAW_ADDRESSES (UINT64_C(1) << 6)    /* `memory` is a device address. */
#define ACCELERATOR_CAPABILITY_STREAMS (UINT64_C(1) << 7)
#define ACCELERATOR_CAPABILITY_BORROWED_STREAMS (UINT64_C(1) << 8) /* `stream` is the vendor's own. */
#define ACCELERATOR_CAPABILITY_EVENTS (UINT64_C(1) << 9)           /* Needs streams. */
#define ACCELERATOR_CAPABILITY_COPIES (UINT64_C(1) << 10)          /* Needs device memory, events. */
#define ACCELERATOR_CAPABILITY_BATCH_COPIES (UINT64_C(1) << 11)    /* Needs copies. */
#define ACCELERATOR_CAPABILITY_CAPTURE (UINT64_C(1) << 12)         /* is_capturing */
#define ACCELERATOR_CAPABILITY_MANAGED (UINT64_C(1) << 13)         /* alloc_managed, free_managed */
#define ACCELERATOR_CAPABILITY_ADVICE (UINT64_C(1) << 14)          /* Needs managed memory. */
#define ACCELERATOR_CAPABILITY_PREFETCH (UINT64_C(1) << 15)        /* Needs managed memory, streams. */

/* What kind of device it is, and how its registrations behave. */
#define ACCELERATOR_TRAIT_PORTABLE (UINT64_C(1) << 0)         /* One can serve every device. */
#define ACCELERATOR_TRAIT_UNREGISTER_WAITS (UINT64_C(1) << 1) /* Releasing may wait for streams. */
#define ACCELERATOR_TRAIT_MEMLOCK_APPLIES (UINT64_C(1) << 2)  /* RLIMIT_MEMLOCK can limit them. */
#define ACCELERATOR_TRAIT_LOCK_ONLY (UINT64_C(1) << 3)        /* No device learns of the pages. */
#define ACCELERATOR_TRAIT_NO_SPLIT (UINT64_C(1) << 4)         /* A buffer is one registration. */
#define ACCELERATOR_TRAIT_SOFTWARE (UINT64_C(1) << 5)         /* No hardware: chosen only by name. */
#define ACCELERATOR_TRAIT_PREFER_HOST_ALLOC (UINT64_C(1) << 6) /* Pools should use alloc_host. */

/* `flags`. Each is passed only to a device that claims what it needs. */
#define ACCELERATOR_REGISTER_PORTABLE 1u
#define ACCELERATOR_REGISTER_MAPPED 2u /* Kernels will address it. */
#define ACCELERATOR_REGISTER_READ_ONLY 4u

#define ACCELERATOR_DIRECTION_UPLOAD 1u /* From the host to the device. */
#define ACCELERATOR_DIRECTION_DOWNLOAD 2u

#define ACCELERATOR_ADVICE_SET_READ_MOSTLY 1u
#define ACCELERATOR_ADVICE_UNSET_READ_MOSTLY 2u
#define ACCELERATOR_ADVICE_SET_PREFERRED_LOCATION 3u
#define ACCELERATOR_ADVICE_UNSET_PREFERRED_LOCATION 4u
#define ACCELERATOR_ADVICE_SET_ACCESSED_BY 5u
#define ACCELERATOR_ADVICE_UNSET_ACCESSED_BY 6u

#define ACCELERATOR_LOCATION_HOST 1u
#define ACCELERATOR_LOCATION_DEVICE 2u /* The device that the call is made on. */

/* What the loading program offers to a plugin. It lives for ever. */
typedef struct accelerator_loader {
    size_t size;
    uint32_t abi_version;
    /* Logs at a level from 1 (error) to 5 (trace). May be null. */
    void (*log)(uint32_t level, const char *message);
} accelerator_loader;

/* The details of a failure. */
typedef struct accelerator_error {
    size_t size;
    int32_t code;       /* The vendor's status, or 0. */
    char code_name[96]; /* The vendor's name for that status. */
    char call[64];      /* The function that failed. */
    char message[1876]; /* The cause and, where there is one, the cure. */
} accelerator_error;

/* The facts about one device. */
typedef struct accelerator_device_info {
    size_t size;
    uint64_t capabilities;
    uint64_t traits;
    size_t alignment;        /* Of a registration's start and length, at most 2 MiB. 0 means 1. */
    size_t max_registration; /* The longest single registration, or 0 for no limit. */
    uint64_t total_memory;   /* In bytes, or 0 if unknown. */
    char name[256];
    char pci_id[32]; /* Such as 0000:3b:00.0, or empty. */
    /* How many can exist at once, or 0 for no limit. Write it only if ACCELERATOR_HAS finds it. */
    size_t max_registration_count;
} accelerator_device_info;

/* Whether a struct that the other side allocated is long enough to have `field`. */
#define ACCELERATOR_HAS(type, pointer, field) \
    ((pointer)->size >= offsetof(type, field) + sizeof((pointer)->field))

/* The two ends of one copy. */
typedef struct accelerator_copy {
    size_t size;
    void *host;
    size_t len;      /* Never 0. */
    uint64_t token;  /* Of the registration that holds the host's end, or 0. */
    uint64_t memory; /* The device's allocation. */
    uint64_t offset; /* Where in that allocation the copy begins. */
} accelerator_copy;

/* A driver's functions. */
typedef struct accelerator_table {
    size_t size;
    uint32_t abi_version;
    /* The highest among working drivers is chosen. A negative one is chosen only by name. */
    int32_t priority;

    /* Starts the vendor's library, and writes the `driver` that later calls get. May be null. */
    int32_t (*load)(void **driver, accelerator_error *error);
    /* Writes a line about the vendor's library. May be null. */
    int32_t (*describe)(void *driver, char *text, size_t capacity, accelerator_error *error);
    /* Required. */
    int32_t (*device_count)(void *driver, uint32_t *count, accelerator_error *error);
    /* Required. Creates no context on the device. */
    int32_t (*device_info)(void *driver, uint32_t ordinal, accelerator_device_info *info,
                           accelerator_error *error);
    /* Required. Writes the `device` that later calls get. A device is never closed. */
    int32_t (*open)(void *driver, uint32_t ordinal, void **device, accelerator_error *error);

    /* Required. Pins a range that is mapped, aligned and overlaps no other, leaving its contents
     * alone, and writes a token that later calls get back. */
    int32_t (*register_host_memory)(void *driver, void *device, void *address, size_t len,
                                    uint32_t flags, uint64_t *token, accelerator_error *error);
    /* Required. Undoes the registration with exactly this range and token. */
    int32_t (*unregister_host_memory)(void *driver, void *device, void *address, size_t len,
                                      uint64_t token, accelerator_error *error);
    /* Writes 1 if anyone in the process has pinned the byte at `address`, else 0. */
    int32_t (*is_registered)(void *driver, void *device, void *address, uint32_t *registered,
                             accelerator_error *error);
    /* Writes the device's address for `address`, which lies in a mapped range. */
    int32_t (*device_pointer)(void *driver, void *device, void *address, size_t len, uint64_t token,
                              uint64_t *pointer, accelerator_error *error);

    /* The vendor's own pinned allocator. */
    int32_t (*alloc_host)(void *driver, void *device, size_t len, uint32_t flags, void **address,
                          uint64_t *token, accelerator_error *error);
    int32_t (*free_host)(void *driver, void *device, void *address, size_t len, uint64_t token,
                         accelerator_error *error);
    int32_t (*alloc_device)(void *driver, void *device, size_t len, uint64_t *memory,
                            accelerator_error *error);
    int32_t (*free_device)(void *driver, void *device, uint64_t memory, accelerator_error *error);

    /* Creates a stream, which runs its work in order and waits for no other. */
    int32_t (*create_stream)(void *driver, void *device, uint64_t *stream,
                             accelerator_error *error);
    /* Gives up a stream without waiting. Its work still runs, and its events still fire. */
    int32_t (*destroy_stream)(void *driver, void *device, uint64_t stream,
                              accelerator_error *error);
    /* Waits for all the work now in a stream. */
    int32_t (*synchronize_stream)(void *driver, void *device, uint64_t stream,
                                  accelerator_error *error);
    /* Writes 1 if the stream is being captured into a graph, else 0. */
    int32_t (*is_capturing)(void *driver, void *device, uint64_t stream, uint32_t *capturing,
                            accelerator_error *error);

    int32_t (*create_event)(void *driver, void *device, uint64_t *event, accelerator_error *error);
    /* Gives up an event without waiting. Streams that wait for it are not affected. */
    int32_t (*destroy_event)(void *driver, void *device, uint64_t event, accelerator_error *error);
    /* Makes an event stand for all the work now in a stream. */
    int32_t (*record_event)(void *driver, void *device, uint64_t event, uint64_t stream,
                            accelerator_error *error);
    /* Writes 1 if the event's work has finished, else 0. Polling alone must see it finish. */
    int32_t (*query_event)(void *driver, void *device, uint64_t event, uint32_t *done,
                           accelerator_error *error);
    /* Sleeps until the event's work has finished. */
    int32_t (*synchronize_event)(void *driver, void *device, uint64_t event,
                                 accelerator_error *error);
    /* Makes later work in a stream wait for the work that the event stands for now. */
    int32_t (*wait_event)(void *driver, void *device, uint64_t stream, uint64_t event,
                          accelerator_error *error);

    /* Puts a copy in a stream. It may block if the host's end is not pinned. */
    int32_t (*copy)(void *driver, void *device, uint64_t stream, uint32_t direction,
                    const accelerator_copy *op, accelerator_error *error);
    /* Puts `count` copies, at least one, in a stream. They lie `ops->size` bytes apart. Unlike
     * other calls, it may have started some of them when it fails. */
    int32_t (*copy_batch)(void *driver, void *device, uint64_t stream, uint32_t direction,
                          const accelerator_copy *ops, size_t count, accelerator_error *error);

    /* Memory that the host and every device use at one address. */
    int32_t (*alloc_managed)(void *driver, void *device, size_t len, void **address,
                             accelerator_error *error);
    int32_t (*free_managed)(void *driver, void *device, void *address, size_t len,
                            accelerator_error *error);
    int32_t (*advise)(void *driver, void *device, void *address, size_t len, uint32_t advice,
                      uint32_t location, accelerator_error *error);
    /* Puts a migration of managed memory in a stream. */
    int32_t (*prefetch)(void *driver, void *device, uint64_t stream, void *address, size_t len,
                        uint32_t location, accelerator_error *error);
} accelerator_table;

/* A plugin's entry point. It does no work but to return a table that lives for ever, and may be
 * called more than once. */
typedef const accelerator_table *(*accelerator_entry)(const accelerator_loader *loader);

#ifdef __cplusplus
}
#define ACCELERATOR_EXTERN extern "C"
#else
#define ACCELERATOR_EXTERN extern
#endif

/* Begins the entry point's definition: ACCELERATOR_ENTRY(acme)(const accelerator_loader *l) {...} */
#define ACCELERATOR_ENTRY(name)                               \
    ACCELERATOR_EXTERN __attribute__((visibility("default"))) \
    const accelerator_table *accelerator_##name##_entry

#endif
