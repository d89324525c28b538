/* The raw pair, and single, batched and staged copies. */
#include "rig.h"

#define LEN (16 * KiB)

static bool is_done(hostpin_transfer *copy) {
  bool done;
  OK(hostpin_transfer_is_done(copy, &done));
  return done;
}

static hostpin_state state_of(const void *address) {
  hostpin_state state;
  OK(hostpin_query(gpu, address, &state));
  return state;
}

TEST(the_raw_pair_shares_inner_ranges_and_refuses_overlaps) {
  char *memory = calloc(4, LEN);
  hostpin_state state;
  OK(hostpin_register_host_memory(gpu, memory, 2 * LEN, NULL, &state));
  CHECK(state != HOSTPIN_STATE_PAGEABLE && state_of(memory + LEN) == state);
  OK(hostpin_register_host_memory(gpu, memory + LEN, 64, NULL, NULL));
  FAILS(hostpin_register_host_memory(gpu, memory + LEN, 2 * LEN, NULL, NULL), OVERLAP, "overlap");
  OK(hostpin_unregister_host_memory(gpu, memory + LEN));
  OK(hostpin_unregister_host_memory(gpu, memory));
  FAILS(hostpin_unregister_host_memory(gpu, memory), NOT_REGISTERED, "no registration");
  CHECK(state_of(memory) == HOSTPIN_STATE_PAGEABLE);
  free(memory);
}

SIMULATOR_TEST(a_failed_unregistration_stands_and_can_be_repeated) {
  char *memory = calloc(1, LEN);
  OK(hostpin_register_host_memory(gpu, memory, LEN, NULL, NULL));
  sim_set("fail:unregister@1=unknown");
  FAILS(hostpin_unregister_host_memory(gpu, memory), DRIVER, "Unregister");
  CHECK(state_of(memory) == HOSTPIN_STATE_REGISTERED);
  OK(hostpin_unregister_host_memory(gpu, memory));
  free(memory);
}

TEST(memory_longer_than_the_staging_ring_comes_back_whole) {
  const size_t len = 200 * KiB + 1;
  unsigned char *sent = malloc(len), *returned = calloc(1, len);
  for (size_t i = 0; i < len; i++) sent[i] = i % 251;
  hostpin_stream stream;
  uint64_t device;
  OK(hostpin_stream_create(gpu, &stream));
  OK(hostpin_device_alloc(gpu, len, &device));
  const int64_t pageable_copies = sim.get ? sim.get("pageable_copies") : 0;
  OK(hostpin_upload(gpu, stream, sent, device, len, NULL));
  OK(hostpin_download(gpu, stream, device, returned, len, NULL));
  CHECK(memcmp(sent, returned, len) == 0);
  CHECK(!sim.get || sim.get("pageable_copies") == pageable_copies);
  OK(hostpin_device_free(gpu, device));
  OK(hostpin_stream_release(gpu, stream));
  free(sent), free(returned);
}

TEST(parts_land_where_they_say_and_bad_ones_copy_nothing) {
  unsigned char *block = block_of(4 * LEN);
  for (int i = 0; i < 4; i++) memset(block + i * LEN, i + 1, LEN);
  hostpin_stream stream;
  hostpin_transfer *copy;
  uint64_t device;
  OK(hostpin_stream_create(gpu, &stream));
  OK(hostpin_device_alloc(gpu, 2 * LEN, &device));
  const hostpin_part crossed[] = {{0, LEN, LEN}, {LEN, 0, LEN}};
  const hostpin_part back[] = {{2 * LEN, 0, LEN}, {3 * LEN, LEN, LEN}};
  const hostpin_part past_the_end[] = {{3 * LEN, 0, LEN}, {0, LEN + 1, LEN}};
  OK(hostpin_upload_parts(gpu, stream, block, 4 * LEN, device, 2 * LEN, crossed, 2, NULL));
  FAILS(hostpin_upload_parts(gpu, stream, block, 4 * LEN, device, 2 * LEN, past_the_end, 2, &copy),
        INVALID_INPUT, "part 1");
  CHECK(copy == NULL);
  FAILS(hostpin_download(gpu, stream, device, block + 3 * LEN, LEN + 1, NULL), INVALID_INPUT,
        "past the end of their block");
  OK(hostpin_download_parts(gpu, stream, device, 2 * LEN, block, 4 * LEN, back, 2, &copy));
  OK(hostpin_transfer_wait(copy));
  CHECK(all_are(block + 2 * LEN, LEN, 2) && all_are(block + 3 * LEN, LEN, 1));

  OK(hostpin_upload(gpu, stream, NULL, 0, 0, &copy));
  CHECK(is_done(copy));
  OK(hostpin_transfer_release(copy));
  OK(hostpin_free(block));
  OK(hostpin_device_free(gpu, device));
  OK(hostpin_stream_release(gpu, stream));
}

SIMULATOR_TEST(a_block_may_be_freed_during_its_copy_pinned_or_not) {
  hostpin_alloc_options options = HOSTPIN_INIT(hostpin_alloc_options);
  const hostpin_policy policies[] = {HOSTPIN_POLICY_REQUIRE, HOSTPIN_POLICY_NEVER};
  for (int i = 0; i < 2; i++) {
    const size_t device = sim.alloc_device(LEN);
    hostpin_transfer *copy;
    void *block;
    options.policy = policies[i];
    OK(hostpin_alloc(pool, LEN, &options, &block));
    /* This makes the ring, since one vendor's registering waits for every stream. */
    OK(hostpin_upload(gpu, NULL, memset(block, 1, LEN), device, LEN, &copy));
    OK(hostpin_transfer_wait(copy));

    sim_set("hold:all");
    OK(hostpin_upload(gpu, NULL, memset(block, 7, LEN), device, LEN, &copy));
    OK(hostpin_free(block));
    CHECK(!is_done(copy));
    OK(hostpin_transfer_release(copy));
    /* A staged upload has read its source by the time it returns, so that block may go at once. */
    CHECK(pool_stats(pool).awaiting_fences.current == (i == 0 ? LEN : 0));
    sim_set("release:all");
    sim_drain();
    CHECK(device_holds(device, LEN, 7) && pool_stats(pool).awaiting_fences.current == 0);
  }
}

SIMULATOR_TEST(a_frameworks_stream_can_be_made_to_wait_for_a_copy) {
  unsigned char *sent = memset(block_of(LEN), 7, LEN), *returned = memset(block_of(LEN), 0, LEN);
  const size_t device = sim.alloc_device(LEN);
  hostpin_stream up = (hostpin_stream)sim.create_stream(),
                 down = (hostpin_stream)sim.create_stream();
  hostpin_transfer *first, *second;
  sim_set("copy_delay:50ms");
  OK(hostpin_upload(gpu, up, sent, device, LEN, &first));
  sim_set("copy_delay:0ms");
  OK(hostpin_transfer_precede(first, gpu, down));
  OK(hostpin_download(gpu, down, device, returned, LEN, &second));
  OK(hostpin_transfer_wait(second));
  CHECK(is_done(first) && all_are(returned, LEN, 7));
  OK(hostpin_transfer_wait(first));
  OK(hostpin_free(sent));
  OK(hostpin_free(returned));
}

SIMULATOR_TEST(a_copy_whose_end_is_in_doubt_can_be_waited_for_again) {
  unsigned char *block = memset(block_of(LEN), 7, LEN);
  const size_t device = sim.alloc_device(LEN);
  hostpin_transfer *copy;
  sim_set("fail:copy@1=invalid_value");
  FAILS(hostpin_upload(gpu, NULL, block, device, LEN, &copy), DRIVER, "invalid value");
  CHECK(copy == NULL);

  sim_set("hold:all,fail:event_record=unknown,fail:stream_sync=unknown");
  FAILS(hostpin_upload(gpu, NULL, block, device, LEN, &copy), DRIVER, "end");
  OK(hostpin_free(block));
  FAILS(hostpin_transfer_wait(copy), DRIVER, "has ended");
  CHECK(pool_stats(pool).awaiting_fences.current == LEN);
  sim_set("clear_faults,release:all");
  OK(hostpin_transfer_wait(copy));
  CHECK(device_holds(device, LEN, 7));
}
