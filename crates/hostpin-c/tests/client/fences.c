/* Memory that someone else's copy uses is not reused early. */
#include "rig.h"

#define LEN (4 * KiB)
#define PER_THREAD_STREAM 2

struct fence {
  bool passed;
  int releases;
};

static bool has_passed(void *fence) { return ((struct fence *)fence)->passed; }
static void release(void *fence) { ((struct fence *)fence)->releases++; }

/* Scribbles on whatever the pool will hand out, and checks that `block` is not among it. */
static void check_not_reused(const void *block) {
  unsigned char *others[4];
  OK(hostpin_trim());
  for (int i = 0; i < 4; i++) CHECK((others[i] = memset(block_of(LEN), 0xee, LEN)) != block);
  for (int i = 0; i < 4; i++) OK(hostpin_free(others[i]));
  CHECK(pool_stats(pool).awaiting_fences.current == LEN);
}

TEST(a_callback_fence_keeps_a_block_and_is_released_once) {
  struct fence first = {false, 0}, second = {false, 0};
  unsigned char *block = block_of(LEN);
  OK(hostpin_keep_until(block, has_passed, &first, release));
  OK(hostpin_keep_until(block + LEN - 1, has_passed, &second, release));
  OK(hostpin_free(block));
  second.passed = true;
  check_not_reused(block);
  CHECK(first.releases == 0);
  first.passed = true;
  CHECK(pool_stats(pool).awaiting_fences.current == 0);
  CHECK(first.releases == 1 && second.releases == 1);

  FAILS(hostpin_keep_until(block, has_passed, &first, release), NOT_FOUND, "no block or region");
  CHECK(first.releases == 2);
}

TEST(a_long_lived_block_does_not_collect_fences) {
  struct fence fence = {true, 0};
  unsigned char *block = block_of(LEN);
  for (int i = 0; i < 200; i++) OK(hostpin_keep_until(block, has_passed, &fence, release));
  CHECK(fence.releases > 150);
  OK(hostpin_free(block));
  OK(hostpin_trim());
  CHECK(fence.releases == 200);
}

struct upload {
  unsigned char *block;
  size_t device, stream;
};

static void *upload_as_a_framework(void *argument) {
  const struct upload *upload = argument;
  CHECK(sim.use_device(0) == 0);
  CHECK(sim.upload(upload->device, (size_t)upload->block, LEN, upload->stream) == 0);
  OK(hostpin_keep_until_stream(upload->block + 100, gpu, (hostpin_stream)upload->stream));
  return NULL;
}

SIMULATOR_TEST(a_block_on_another_threads_per_thread_stream_is_not_reused_early) {
  struct upload upload = {memset(block_of(LEN), 7, LEN), sim.alloc_device(LEN), PER_THREAD_STREAM};
  /* Only the other thread's stream stops, so an event recorded on this one's would pass at once. */
  CHECK(sim.synchronize(PER_THREAD_STREAM) == 0);
  sim_set("hold:all,release:2");
  on_another_thread(upload_as_a_framework, &upload);
  OK(hostpin_free(upload.block));
  OK(hostpin_stream_synchronize(gpu, (hostpin_stream)PER_THREAD_STREAM));
  check_not_reused(upload.block);

  sim_set("release:all");
  sim_drain();
  CHECK(device_holds(upload.device, LEN, 7) && pool_stats(pool).awaiting_fences.current == 0);
}

SIMULATOR_TEST(a_stream_that_is_named_before_its_copy_is_fenced_at_the_free) {
  unsigned char *block = memset(block_of(LEN), 7, LEN);
  size_t device = sim.alloc_device(LEN), stream = sim.create_stream();
  OK(hostpin_fence_at_free(block + 100, gpu, (hostpin_stream)stream));
  sim_set("hold:all");
  CHECK(sim.upload(device, (size_t)block, LEN, stream) == 0);
  OK(hostpin_free(block));
  FAILS(hostpin_fence_at_free(block, gpu, (hostpin_stream)stream), NOT_FOUND, "no block");
  check_not_reused(block);

  sim_set("release:all");
  sim_drain();
  CHECK(device_holds(device, LEN, 7) && pool_stats(pool).awaiting_fences.current == 0);
}

DECLARE(a_stream_that_is_captured_at_the_free_is_fenced_afterwards, CURRENT_SIMULATOR) {
  unsigned char *block = memset(block_of(LEN), 7, LEN);
  size_t device = sim.alloc_device(LEN), stream = sim.create_stream();
  sim_set("hold:all");
  CHECK(sim.upload(device, (size_t)block, LEN, stream) == 0);
  OK(hostpin_fence_at_free(block, gpu, (hostpin_stream)stream));
  CHECK(sim.begin_capture(stream) == 0);
  OK(hostpin_free(block));
  check_not_reused(block);
  CHECK(sim.end_capture(stream) != 0);
  check_not_reused(block);

  sim_set("release:all");
  sim_drain();
  CHECK(device_holds(device, LEN, 7) && pool_stats(pool).awaiting_fences.current == 0);
}

DECLARE(a_block_in_a_captured_graph_is_kept_until_graphs_are_released, CURRENT_SIMULATOR) {
  struct upload upload = {block_of(LEN), sim.alloc_device(LEN), sim.create_stream()};
  CHECK(sim.begin_capture(upload.stream) == 0);
  upload_as_a_framework(&upload);
  OK(hostpin_free(upload.block));
  CHECK(sim.end_capture(upload.stream) != 0);
  check_not_reused(upload.block);
  OK(hostpin_release_captured());
  CHECK(pool_stats(pool).awaiting_fences.current == 0);
}
