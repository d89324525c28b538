/* Regions of each backing, their chunks, and their end. */
#include <stdio.h>
#include <unistd.h>

#include "rig.h"

static hostpin_region *region_of(hostpin_backing backing, const hostpin_pin_options *options) {
  hostpin_region *region;
  backing.size = sizeof backing;
  OK(hostpin_region_create(gpu, &backing, options, &region));
  return region;
}

static hostpin_region_info info_of(hostpin_region *region) {
  hostpin_region_info info = HOSTPIN_INIT(hostpin_region_info);
  OK(hostpin_region_get_info(region, &info));
  return info;
}

static void check_shared_and_close(hostpin_region *one, hostpin_region *other) {
  memset(info_of(one).start, 7, 64 * KiB);
  CHECK(info_of(other).len == 64 * KiB && all_are(info_of(other).start, 64 * KiB, 7));
  OK(hostpin_region_close(other));
  CHECK(lseek(info_of(one).fd, 0, SEEK_END) == 64 * KiB);
  OK(hostpin_region_close(one));
}

TEST(regions_share_memory_by_descriptor_and_by_name) {
  hostpin_region *memfd =
      region_of((hostpin_backing){.kind = HOSTPIN_BACKING_MEMFD, .len = 64 * KiB}, NULL);
  check_shared_and_close(
      memfd,
      region_of((hostpin_backing){.kind = HOSTPIN_BACKING_FD, .fd = info_of(memfd).fd}, NULL));

  char name[64];
  snprintf(name, sizeof name, "hostpin-client-%d", (int)getpid());
  const hostpin_backing named = {.kind = HOSTPIN_BACKING_SHARED, .len = 64 * KiB, .name = name};
  hostpin_region *one = region_of(named, NULL), *other = region_of(named, NULL);
  OK(hostpin_unlink_shared(name));
  check_shared_and_close(one, other);

  const hostpin_backing closed = {.size = sizeof closed, .kind = HOSTPIN_BACKING_FD, .fd = -1};
  FAILS(hostpin_region_create(gpu, &closed, NULL, &one), INVALID_INPUT, "descriptor -1");
}

TEST(a_read_only_file_is_never_a_destination) {
  char path[] = "region-XXXXXX";
  const int fd = mkstemp(path);
  CHECK(fd >= 0 && write(fd, "weights", 7) == 7 && close(fd) == 0);
  const hostpin_pin_options options = {.size = sizeof options, .policy = HOSTPIN_POLICY_PREFER};
  hostpin_region *region =
      region_of((hostpin_backing){.kind = HOSTPIN_BACKING_FILE, .name = path}, &options);
  CHECK(unlink(path) == 0);
  const hostpin_region_info info = info_of(region);
  CHECK(info.len == 7 && !info.writable && memcmp(info.start, "weights", 7) == 0);
  uint64_t device;
  OK(hostpin_device_alloc(gpu, 7, &device));
  FAILS(hostpin_download(gpu, NULL, device, info.start, 7, NULL), INVALID_INPUT, "read-only");
  OK(hostpin_device_free(gpu, device));
  OK(hostpin_region_close(region));
}

DECLARE(each_chunk_of_a_mapped_region_has_a_device_address, CURRENT_SIMULATOR) {
  const hostpin_pin_options options = {
      .size = sizeof options, .chunk = 128 * KiB, .mapped = HOSTPIN_ON};
  hostpin_region *region = region_of((hostpin_backing){.len = 320 * KiB}, &options);
  hostpin_chunk chunks[4] = {{0, 0, 0}};
  size_t count;
  OK(hostpin_region_chunks(region, gpu, chunks, 2, &count));
  CHECK(count == 3 && chunks[2].len == 0);
  OK(hostpin_region_chunks(region, gpu, chunks, 4, &count));
  CHECK(chunks[2].offset == 256 * KiB && chunks[2].len == 64 * KiB);
  for (int i = 0; i < 3; i++) {
    memset((char *)info_of(region).start + chunks[i].offset, i + 1, chunks[i].len);
    CHECK(device_holds(chunks[i].device_address, chunks[i].len, i + 1));
  }
  OK(hostpin_region_close(region));
}

TEST(a_transient_region_is_pinned_in_the_background_grows_and_goes_with_its_user) {
  char name[64], path[80];
  snprintf(name, sizeof name, "hostpin-client-%d", (int)getpid());
  snprintf(path, sizeof path, "/dev/shm/%s", name);
  const hostpin_pin_options options = {
      .size = sizeof options, .background = HOSTPIN_ON, .max_size = 64 * MiB, .dont_dump = HOSTPIN_ON};
  hostpin_region *region = region_of(
      (hostpin_backing){.kind = HOSTPIN_BACKING_TRANSIENT, .len = 64 * KiB, .name = name}, &options);
  char *start = info_of(region).start;
  OK(hostpin_region_grow(region, MiB));
  FAILS(hostpin_region_grow(region, 65 * MiB), INVALID_INPUT, "max_size");
  start[MiB - 1] = 7;
  bool all_pinned = false;
  OK(hostpin_region_wait_ready(region, &all_pinned));
  OK(hostpin_region_wait_ready(region, NULL));
  const hostpin_region_info info = info_of(region);
  CHECK(all_pinned && info.start == start && info.len == MiB && info.ready_bytes == MiB);
  CHECK(access(path, F_OK) == 0);
  OK(hostpin_region_close(region));
  CHECK(access(path, F_OK) != 0);
}

TEST(only_the_parts_that_are_named_are_pinned) {
  const hostpin_range parts[] = {{0, 64 * KiB}, {512 * KiB, 128 * KiB}};
  hostpin_pin_options options = {.size = sizeof options, .only = parts, .only_count = 2};
  const hostpin_backing backing = {.size = sizeof backing, .kind = HOSTPIN_BACKING_MEMFD, .len = MiB};
  hostpin_region *region = region_of(backing, &options);
  CHECK(info_of(region).ready_bytes == 64 * KiB && all_stats().pinned.current == 192 * KiB);
  CHECK(info_of(region).reason == HOSTPIN_REASON_PARTIAL);
  OK(hostpin_region_close(region));
  options.only = NULL;
  FAILS(hostpin_region_create(gpu, &backing, &options, &region), INVALID_INPUT, "only");
}

static bool stop(void *told, size_t total, size_t faulted_in, size_t registered) {
  CHECK(faulted_in <= total && registered <= total);
  *(size_t *)told = total;
  return false;
}

TEST(the_progress_callback_can_cancel) {
  size_t told = 0;
  const hostpin_backing backing = {.size = sizeof backing, .len = MiB};
  const hostpin_pin_options options = {
      .size = sizeof options, .progress = stop, .progress_context = &told};
  hostpin_region *region;
  FAILS(hostpin_region_create(gpu, &backing, &options, &region), CANCELLED, "");
  CHECK(told == MiB && region == NULL);
}

static bool passed, freed;
static bool has_passed(void *context) { return (void)context, passed; }
static void free_memory(void *memory) {
  free(memory), __atomic_store_n(&freed, true, __ATOMIC_RELEASE);
}

TEST(the_callers_memory_is_let_go_only_after_the_regions_fences) {
  char *memory = calloc(1, 64 * KiB);
  hostpin_region *region;
  OK(hostpin_region_register(gpu, memory, 64 * KiB, NULL, memory, free_memory, &region));
  OK(hostpin_keep_until(memory + KiB, has_passed, NULL, NULL));
  FAILS(hostpin_region_close(region), IN_USE, "fence");
  OK(hostpin_region_release(region));
  OK(hostpin_trim());
  CHECK(!freed && all_stats().pinned.current >= 64 * KiB);
  passed = true;
  while (!__atomic_load_n(&freed, __ATOMIC_ACQUIRE)) OK(hostpin_trim());
}
