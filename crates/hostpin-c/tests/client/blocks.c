/* Allocating, finding and freeing blocks, and the figures that follow them. */
#include <pthread.h>

#include "rig.h"

TEST(a_pointer_anywhere_inside_a_block_finds_it) {
  const size_t lens[] = {1, 64, 65, 1023, 1024, 16 * KiB - 1, 64 * KiB + 1, MiB + 3};
  for (size_t i = 0; i < sizeof lens / sizeof *lens; i++) {
    unsigned char *block = block_of(lens[i]);
    const size_t offsets[] = {0, lens[i] / 2, lens[i] - 1};
    for (size_t j = 0; j < 3; j++) {
      hostpin_block_info info = HOSTPIN_INIT(hostpin_block_info);
      OK(hostpin_find(block + offsets[j], &info));
      CHECK(info.start == block && info.len == lens[i] && hostpin_owns(block + offsets[j]));
      CHECK(info.state == (sim.get ? HOSTPIN_STATE_REGISTERED : HOSTPIN_STATE_LOCKED));
    }
    CHECK(!hostpin_owns(block - 1) && !hostpin_owns(block + lens[i]));
    OK(hostpin_free(block));
    CHECK(!hostpin_owns(block));
  }
}

TEST(double_foreign_and_interior_frees_are_errors_that_free_nothing) {
  unsigned char *kept = block_of(4 * KiB), *freed = block_of(4 * KiB), *foreign = calloc(1, 64);
  OK(hostpin_free(freed));
  FAILS(hostpin_free(freed), NOT_FOUND, "freed already");
  FAILS(hostpin_free(foreign), NOT_FOUND, "never hostpin's");
  FAILS(hostpin_free(kept + 64), INVALID_INPUT, "inside the block");
  CHECK(pool_stats(pool).requested.current == 4 * KiB);
  OK(hostpin_free(kept));
  free(foreign);
}

TEST(blocks_of_size_zero_are_distinct_and_are_freed) {
  unsigned char *one = block_of(0), *other = block_of(0);
  hostpin_block_info info = HOSTPIN_INIT(hostpin_block_info);
  OK(hostpin_find(one, &info));
  CHECK(one && other && one != other && info.len == 0);
  OK(hostpin_free(one));
  OK(hostpin_free(other));
}

TEST(a_freed_block_is_reused_without_the_driver_until_a_trim) {
  unsigned char *block = block_of(4 * KiB);
  memset(block, 7, 4 * KiB);
  OK(hostpin_free(block));
  const hostpin_stats before = all_stats();

  hostpin_alloc_options options = HOSTPIN_INIT(hostpin_alloc_options);
  options.zeroed = true;
  void *again;
  OK(hostpin_alloc(pool, 4 * KiB, &options, &again));
  CHECK(again == block && all_are(again, 4 * KiB, 0));
  OK(hostpin_trim());
  CHECK(all_stats().register_calls == before.register_calls);
  CHECK(all_stats().pinned.current == before.pinned.current);

  OK(hostpin_free(again));
  OK(hostpin_pool_trim(pool));
  CHECK(pool_stats(pool).idle.current == 0 && pool_stats(pool).requested.peak >= 4 * KiB);
  OK(hostpin_reset_peaks());
  CHECK(pool_stats(pool).requested.peak == 0);
}

TEST(beyond_the_budget_the_policy_decides) {
  hostpin_alloc_options options = HOSTPIN_INIT(hostpin_alloc_options);
  hostpin_block_info info = HOSTPIN_INIT(hostpin_block_info);
  void *block;
  OK(hostpin_configure("budget:64KiB"));
  FAILS(hostpin_alloc(pool, 256 * KiB, &options, &block), OVER_BUDGET, "budget");
  options.policy = HOSTPIN_POLICY_PREFER;
  OK(hostpin_alloc(pool, 256 * KiB, &options, &block));
  OK(hostpin_find((char *)block + 200 * KiB, &info));
  CHECK(info.state == HOSTPIN_STATE_PAGEABLE && info.reason == HOSTPIN_REASON_BUDGET);
  CHECK(all_stats().pageable_bytes == 256 * KiB);
  OK(hostpin_free(block));
}

TEST(a_capped_pool_refuses_what_the_budget_would_grant) {
  hostpin_pool_options options = HOSTPIN_INIT(hostpin_pool_options);
  hostpin_pool *capped;
  void *block, *more;
  options.max_pinned = MiB;
  OK(hostpin_pool_create(gpu, &options, &capped));
  OK(hostpin_alloc(capped, MiB, NULL, &block));
  FAILS(hostpin_alloc(capped, 1, NULL, &more), OVER_BUDGET, "max_pinned");
  OK(hostpin_free(block));
  OK(hostpin_pool_release(capped));
}

TEST(a_pool_over_a_region_keeps_it_until_the_last_block_is_freed) {
  hostpin_backing backing = HOSTPIN_INIT(hostpin_backing);
  hostpin_region_info whole = HOSTPIN_INIT(hostpin_region_info);
  hostpin_block_info part = HOSTPIN_INIT(hostpin_block_info);
  hostpin_region *region;
  hostpin_pool *over;
  void *block, *more;
  backing.len = MiB;
  OK(hostpin_region_create(gpu, &backing, NULL, &region));
  OK(hostpin_region_get_info(region, &whole));
  OK(hostpin_pool_create_over(region, NULL, &over));
  OK(hostpin_alloc(over, MiB, NULL, &block));
  OK(hostpin_find((char *)block + KiB, &part));
  CHECK(part.start == whole.start && part.state == whole.state);
  FAILS(hostpin_alloc(over, 1, NULL, &more), OUT_OF_MEMORY, "region");

  OK(hostpin_pool_release(over));
  FAILS(hostpin_region_close(region), IN_USE, "pool");
  OK(hostpin_free(block));
  OK(hostpin_region_close(region));
  FAILS(hostpin_pool_create_over(region, NULL, &over), NOT_FOUND, "region");
}

TEST(a_separate_pools_blocks_are_counted_apart_and_outlive_it) {
  hostpin_pool_options named = HOSTPIN_INIT(hostpin_pool_options);
  hostpin_alloc_options tagged = HOSTPIN_INIT(hostpin_alloc_options);
  hostpin_pool *separate;
  hostpin_tag same;
  named.name = "the \"loader\"";
  OK(hostpin_tag_named("batches", &tagged.tag));
  OK(hostpin_tag_named("batches", &same));
  CHECK(same == tagged.tag && same != 0);
  OK(hostpin_pool_create(gpu, &named, &separate));
  OK(hostpin_pool_reserve(separate, MiB));

  void *block;
  OK(hostpin_alloc(separate, 100000, &tagged, &block));
  CHECK(pool_stats(separate).requested.current == 100000 &&
        pool_stats(pool).requested.current == 0);
  CHECK(pool_stats(separate).slabs_pinned == 1 && pool_stats(separate).held.current == MiB);
  char json[8 * KiB];
  size_t len;
  OK(hostpin_stats_json(json, sizeof json, &len));
  CHECK(strstr(json, "\"batches\":100000") && strstr(json, "\"the \\\"loader\\\"\""));
  OK(hostpin_node_stats_json(json, sizeof json, &len));
  CHECK(strstr(json, "\"processes\":[{"));

  OK(hostpin_pool_release(separate));
  memset(block, 1, 100000);
  OK(hostpin_free(block));
}

enum { THREADS = 3, ROUNDS = 300 };
static void *passed_on;

/* Frees whichever block another thread left, which must be whole. */
static void *swap_blocks(void *seed) {
  for (size_t round = 0; round < ROUNDS; round++) {
    const size_t len = 1 + ((size_t)seed + round) * 7919 % 3000;
    hostpin_block_info info = HOSTPIN_INIT(hostpin_block_info);
    void *block =
        __atomic_exchange_n(&passed_on, memset(block_of(len), len % 256, len), __ATOMIC_ACQ_REL);
    if (!block) continue;
    OK(hostpin_find(block, &info));
    CHECK(all_are(block, info.len, info.len % 256));
    OK(hostpin_free(block));
  }
  return NULL;
}

TEST(any_thread_frees_any_block) {
  const uint64_t before = pool_stats(pool).frees;
  pthread_t threads[THREADS];
  for (size_t i = 0; i < THREADS; i++)
    CHECK(!pthread_create(&threads[i], NULL, swap_blocks, (void *)i));
  for (size_t i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
  OK(hostpin_free(passed_on));
  CHECK(pool_stats(pool).frees - before == THREADS * ROUNDS);
}
