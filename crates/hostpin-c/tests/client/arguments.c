/* Null pointers, bad values, structs of other ages, and text. */
#include "rig.h"

#include <accelerator.h>
#include <stdio.h>

#define NULL_IS_REFUSED(call) FAILS(call, INVALID_INPUT, "null")

TEST(every_null_pointer_is_an_error) {
  hostpin_accelerator *other;
  hostpin_accelerator_info info = HOSTPIN_INIT(hostpin_accelerator_info);
  hostpin_block_info found = HOSTPIN_INIT(hostpin_block_info);
  hostpin_region_info facts = HOSTPIN_INIT(hostpin_region_info);
  hostpin_pool_stats figures = HOSTPIN_INIT(hostpin_pool_stats);
  hostpin_backing backing = HOSTPIN_INIT(hostpin_backing);
  hostpin_pool *made;
  hostpin_region *region;
  hostpin_stream stream;
  hostpin_state state;
  hostpin_tag tag;
  uint64_t address;
  size_t len;
  bool done;
  char text[8];
  void *out, *block = block_of(64);
  OK(hostpin_stream_create(gpu, &stream));
  OK(hostpin_device_alloc(gpu, 64, &address));

  NULL_IS_REFUSED(hostpin_accelerator_auto(NULL));
  NULL_IS_REFUSED(hostpin_accelerator_open(NULL, &other));
  NULL_IS_REFUSED(hostpin_accelerator_open("host", NULL));
  NULL_IS_REFUSED(hostpin_accelerator_get_info(NULL, &info));
  NULL_IS_REFUSED(hostpin_accelerator_get_info(gpu, NULL));
  NULL_IS_REFUSED(hostpin_drivers(NULL, 8, &len));
  NULL_IS_REFUSED(hostpin_drivers(text, 8, NULL));
  NULL_IS_REFUSED(hostpin_device_count(NULL, &len));
  NULL_IS_REFUSED(hostpin_device_count("host", NULL));
  NULL_IS_REFUSED(hostpin_register_host_memory(NULL, block, 64, NULL, NULL));
  NULL_IS_REFUSED(hostpin_register_host_memory(gpu, NULL, 64, NULL, NULL));
  NULL_IS_REFUSED(hostpin_unregister_host_memory(NULL, block));
  NULL_IS_REFUSED(hostpin_unregister_host_memory(gpu, NULL));
  NULL_IS_REFUSED(hostpin_query(NULL, block, &state));
  NULL_IS_REFUSED(hostpin_query(gpu, block, NULL));
  NULL_IS_REFUSED(hostpin_configure(NULL));
  NULL_IS_REFUSED(hostpin_config(NULL, 8, &len));
  NULL_IS_REFUSED(hostpin_tag_named(NULL, &tag));
  NULL_IS_REFUSED(hostpin_tag_named("tag", NULL));
  NULL_IS_REFUSED(hostpin_default_pool(NULL, &made));
  NULL_IS_REFUSED(hostpin_default_pool(gpu, NULL));
  NULL_IS_REFUSED(hostpin_pool_create(NULL, NULL, &made));
  NULL_IS_REFUSED(hostpin_pool_create(gpu, NULL, NULL));
  NULL_IS_REFUSED(hostpin_pool_create_over(NULL, NULL, &made));
  NULL_IS_REFUSED(hostpin_pool_release(NULL));
  NULL_IS_REFUSED(hostpin_pool_reserve(NULL, 64));
  NULL_IS_REFUSED(hostpin_pool_trim(NULL));
  NULL_IS_REFUSED(hostpin_pool_shrink(NULL));
  NULL_IS_REFUSED(hostpin_pool_get_stats(NULL, &figures));
  NULL_IS_REFUSED(hostpin_pool_get_stats(pool, NULL));
  NULL_IS_REFUSED(hostpin_alloc(NULL, 64, NULL, &out));
  NULL_IS_REFUSED(hostpin_alloc(pool, 64, NULL, NULL));
  NULL_IS_REFUSED(hostpin_free(NULL));
  NULL_IS_REFUSED(hostpin_find(NULL, &found));
  NULL_IS_REFUSED(hostpin_find(block, NULL));
  NULL_IS_REFUSED(hostpin_keep_until_stream(NULL, gpu, stream));
  NULL_IS_REFUSED(hostpin_keep_until_stream(block, NULL, stream));
  NULL_IS_REFUSED(hostpin_keep_until(block, NULL, NULL, NULL));
  NULL_IS_REFUSED(hostpin_region_create(NULL, &backing, NULL, &region));
  NULL_IS_REFUSED(hostpin_region_create(gpu, NULL, NULL, &region));
  NULL_IS_REFUSED(hostpin_region_create(gpu, &backing, NULL, NULL));
  backing.kind = HOSTPIN_BACKING_FILE;
  NULL_IS_REFUSED(hostpin_region_create(gpu, &backing, NULL, &region));
  NULL_IS_REFUSED(hostpin_region_register(gpu, NULL, 64, NULL, NULL, NULL, &region));
  NULL_IS_REFUSED(hostpin_region_register(gpu, block, 64, NULL, NULL, NULL, NULL));
  NULL_IS_REFUSED(hostpin_region_get_info(NULL, &facts));
  NULL_IS_REFUSED(hostpin_region_chunks(NULL, gpu, NULL, 0, &len));
  NULL_IS_REFUSED(hostpin_region_close(NULL));
  NULL_IS_REFUSED(hostpin_region_release(NULL));
  NULL_IS_REFUSED(hostpin_unlink_shared(NULL));
  NULL_IS_REFUSED(hostpin_stream_create(gpu, NULL));
  NULL_IS_REFUSED(hostpin_stream_release(NULL, stream));
  NULL_IS_REFUSED(hostpin_stream_synchronize(NULL, stream));
  NULL_IS_REFUSED(hostpin_device_alloc(gpu, 64, NULL));
  NULL_IS_REFUSED(hostpin_device_free(NULL, address));
  NULL_IS_REFUSED(hostpin_upload(NULL, stream, block, address, 64, NULL));
  NULL_IS_REFUSED(hostpin_upload(gpu, stream, NULL, address, 64, NULL));
  NULL_IS_REFUSED(hostpin_upload(gpu, stream, block, 0, 64, NULL));
  NULL_IS_REFUSED(hostpin_download(gpu, stream, address, NULL, 64, NULL));
  NULL_IS_REFUSED(hostpin_upload_parts(gpu, stream, block, 64, address, 64, NULL, 1, NULL));
  NULL_IS_REFUSED(hostpin_download_parts(gpu, stream, address, 64, block, 64, NULL, 1, NULL));
  NULL_IS_REFUSED(hostpin_transfer_is_done(NULL, &done));
  NULL_IS_REFUSED(hostpin_transfer_precede(NULL, gpu, stream));
  NULL_IS_REFUSED(hostpin_transfer_wait(NULL));
  NULL_IS_REFUSED(hostpin_transfer_release(NULL));
  NULL_IS_REFUSED(hostpin_get_stats(NULL));
  NULL_IS_REFUSED(hostpin_stats_json(text, 8, NULL));
  CHECK(!hostpin_owns(NULL));

  OK(hostpin_free(block));
  OK(hostpin_device_free(gpu, address));
  OK(hostpin_stream_release(gpu, stream));
}

TEST(a_handle_that_has_ended_is_an_error) {
  hostpin_backing backing = HOSTPIN_INIT(hostpin_backing);
  hostpin_pool *separate;
  hostpin_region *region;
  hostpin_stream stream;
  hostpin_transfer *copy;
  uint64_t address;
  void *block = block_of(64);
  OK(hostpin_pool_create(gpu, NULL, &separate));
  OK(hostpin_region_create(gpu, &backing, NULL, &region));
  OK(hostpin_stream_create(gpu, &stream));
  OK(hostpin_device_alloc(gpu, 64, &address));
  OK(hostpin_upload(gpu, stream, block, address, 64, &copy));

  FAILS(hostpin_transfer_wait((hostpin_transfer *)region), NOT_FOUND, "transfer");
  OK(hostpin_transfer_wait(copy));
  FAILS(hostpin_transfer_wait(copy), NOT_FOUND, "released already");
  FAILS(hostpin_transfer_release(copy), NOT_FOUND, "released already");
  OK(hostpin_free(block));
  OK(hostpin_pool_release(separate));
  FAILS(hostpin_pool_release(separate), NOT_FOUND, "released already");
  FAILS(hostpin_alloc(separate, 64, NULL, &block), NOT_FOUND, "released already");
  FAILS(hostpin_pool_release(pool), INVALID_INPUT, "default pool");
  OK(hostpin_region_close(region));
  FAILS(hostpin_region_release(region), NOT_FOUND, "released already");
  OK(hostpin_stream_release(gpu, stream));
  FAILS(hostpin_stream_release(gpu, stream), NOT_FOUND, "released already");
  OK(hostpin_device_free(gpu, address));
  FAILS(hostpin_device_free(gpu, address), NOT_FOUND, "released already");
}

TEST(values_that_mean_nothing_are_refused) {
  const hostpin_alloc_options none = HOSTPIN_INIT(hostpin_alloc_options);
  hostpin_alloc_options options;
  void *block = &options;
  options = none, options.policy = 4;
  FAILS(hostpin_alloc(pool, 64, &options, &block), INVALID_INPUT, "hostpin_policy");
  CHECK(block == NULL);
  options = none, options.zeroed = 3;
  FAILS(hostpin_alloc(pool, 64, &options, &block), INVALID_INPUT, "zeroed");
  options = none, options.tag = UINT32_MAX;
  FAILS(hostpin_alloc(pool, 64, &options, &block), INVALID_INPUT, "tag");
  options = none, options.align = 3;
  FAILS(hostpin_alloc(pool, 64, &options, &block), INVALID_INPUT, "power of two");
  FAILS(hostpin_alloc(pool, SIZE_MAX, NULL, &block), INVALID_INPUT, "");

  hostpin_accelerator *other;
  FAILS(hostpin_accelerator_open("\xff", &other), INVALID_INPUT, "UTF-8");
  FAILS(hostpin_accelerator_open("acme", &other), UNKNOWN_DRIVER, "acme");
  FAILS(hostpin_accelerator_open("host:7", &other), UNAVAILABLE, "host");
}

/* Each struct is exactly as long as it says, so that valgrind sees any access past its end. */
static void *struct_of(size_t size) {
  size_t *made = calloc(1, size);
  CHECK(made);
  *made = size;
  return made;
}

TEST(an_older_programs_options_get_defaults_for_the_rest) {
  size_t *older = struct_of(offsetof(hostpin_alloc_options, zeroed));
  older[1] = 8 * KiB;
  void *first = block_of(64), *block;
  OK(hostpin_alloc(pool, 64, (void *)older, &block));
  CHECK((size_t)block % (8 * KiB) == 0);
  OK(hostpin_free(block));
  OK(hostpin_free(first));

  older[0] = 0;
  FAILS(hostpin_alloc(pool, 64, (void *)older, &block), INVALID_INPUT, "HOSTPIN_INIT");
  older[0] = SIZE_MAX;
  FAILS(hostpin_alloc(pool, 64, (void *)older, &block), INVALID_INPUT, "HOSTPIN_INIT");
  free(older);
}

TEST(a_newer_programs_options_work_unless_they_ask_for_more) {
  unsigned char *newer = struct_of(sizeof(hostpin_alloc_options) + 16);
  void *block;
  OK(hostpin_alloc(pool, 64, (void *)newer, &block));
  OK(hostpin_free(block));
  newer[sizeof(hostpin_alloc_options) + 15] = 1;
  FAILS(hostpin_alloc(pool, 64, (void *)newer, &block), UNSUPPORTED, "older hostpin");
  free(newer);
}

TEST(results_fit_a_struct_of_any_age) {
  uint64_t *older = struct_of(offsetof(hostpin_stats, charged_bytes));
  OK(hostpin_get_stats((void *)older));
  CHECK(older[0] == 16 && older[1] == 6 * MiB);
  free(older);

  hostpin_stats *newer = struct_of(sizeof *newer + 16);
  memset(newer + 1, 0xff, 16);
  OK(hostpin_get_stats(newer));
  CHECK(newer->budget_bytes == 6 * MiB && all_are(newer + 1, 16, 0));
  free(newer);
}

TEST(text_is_cut_to_the_room_that_there_is) {
  size_t len, same;
  OK(hostpin_drivers(NULL, 0, &len));
  char *whole = malloc(len + 1), *cut = malloc(len);
  OK(hostpin_drivers(whole, len + 1, &same));
  CHECK(same == len && strcmp(whole, "supa,cuda,rocm,npu,host,xpu") == 0);
  OK(hostpin_drivers(cut, len, &same));
  CHECK(same == len && strcmp(cut, "supa,cuda,rocm,npu,host,xp") == 0);
  free(whole), free(cut);
}

TEST(a_bad_setting_changes_nothing) {
  char text[1024];
  size_t len;
  FAILS(hostpin_configure("budget:1MiB,colour:red"), INVALID_SETTING, "colour");
  CHECK(all_stats().budget_bytes == 6 * MiB);
  OK(hostpin_configure("budget:1MiB"));
  OK(hostpin_config(text, sizeof text, &len));
  CHECK(all_stats().budget_bytes == MiB && strstr(text, "pin:require"));
}

TEST(a_device_has_one_handle_and_states_its_facts) {
  hostpin_accelerator_info info = HOSTPIN_INIT(hostpin_accelerator_info);
  hostpin_accelerator *named, *chosen;
  size_t count;
  OK(hostpin_accelerator_get_info(gpu, &info));
  CHECK(info.ordinal == 0 && info.pin_limit == 6 * MiB && strlen(info.name) > 0);
  OK(hostpin_accelerator_open(info.driver, &named));
  OK(hostpin_accelerator_auto(&chosen));
  OK(hostpin_device_count(info.driver, &count));
  CHECK(named == gpu && chosen == gpu && count == 1);
}

TEST(a_device_tells_its_capabilities_and_is_found_by_its_address) {
  hostpin_accelerator_info info = HOSTPIN_INIT(hostpin_accelerator_info);
  hostpin_accelerator *found;
  char name[64];
  OK(hostpin_accelerator_get_info(gpu, &info));
  CHECK(info.capabilities & ACCELERATOR_CAPABILITY_COPIES);
  CHECK(!(info.capabilities & ACCELERATOR_CAPABILITY_QUERY) == !strcmp(info.driver, "supa"));
  CHECK(!strcmp(info.pci_id, strcmp(info.driver, "host") ? "feed:3b:00.0" : ""));
  snprintf(name, sizeof name, "%s:%s", info.driver, *info.pci_id ? info.pci_id : "0");
  OK(hostpin_accelerator_open(name, &found));
  CHECK(found == gpu);
}

TEST(the_table_reaches_the_same_library) {
  const hostpin_api *api = hostpin_get_api();
  CHECK(api->size == sizeof *api && api->abi_version() == HOSTPIN_ABI_VERSION);
  CHECK(strcmp(api->version(), hostpin_version()) == 0);
  void *block = block_of(64);
  OK(api->free(block));
  CHECK(!hostpin_owns(block));
}
