// The C++ header.
#include <hostpin.hpp>

#include "rig.h"

namespace {

hostpin::accelerator device() { return hostpin::accelerator(gpu); }

template <class Body>
hostpin_status thrown_by(Body body) try {
  body();
  return HOSTPIN_OK;
} catch (const hostpin::error &error) {
  return error.status();
}

}  // namespace

TEST(a_moved_buffer_is_freed_once_by_its_last_owner) {
  const hostpin::pool separate(device(), HOSTPIN_INIT(hostpin_pool_options));
  {
    hostpin::buffer first = separate.alloc(100), second = separate.alloc(200);
    second = std::move(first);
    CHECK(!first.data() && first.size() == 0 && second.size() == 100);
    CHECK(separate.stats().requested.current == 100 && second.state() != HOSTPIN_STATE_PAGEABLE);
  }
  CHECK(separate.stats().frees == 2 && separate.stats().requested.current == 0);
  CHECK(hostpin::stats_json().back() == '}' &&
        hostpin::config().find("pin:require") != std::string::npos);
}

TEST(a_buffer_outlives_its_pool_and_that_pools_region) {
  hostpin::buffer page;
  {
    auto backing = HOSTPIN_INIT(hostpin_backing);
    backing.len = MiB;
    const hostpin::region cache(device(), backing);
    page = hostpin::pool(cache, HOSTPIN_INIT(hostpin_pool_options)).alloc(128 * KiB);
    CHECK(static_cast<void *>(page.data()) == cache.data());
  }
  CHECK(all_are(page.data(), page.size(), 0) && page.state() != HOSTPIN_STATE_PAGEABLE);
}

TEST(containers_get_pinned_and_aligned_memory_or_bad_alloc) {
  struct alignas(4096) page {
    char bytes[4096];
  };
  hostpin::memory_resource pinned{hostpin::pool(device())}, another{hostpin::pool(device())};
  std::pmr::vector<int> numbers(&pinned);
  for (int i = 0; i < 1000; i++) numbers.push_back(i);
  const std::pmr::vector<page> pages(3, &pinned);
  CHECK(hostpin_owns(&numbers[999]) && device().query(&numbers[999]) != HOSTPIN_STATE_PAGEABLE);
  CHECK(reinterpret_cast<size_t>(pages.data()) % 4096 == 0);
  CHECK(pinned == another && pinned != *std::pmr::new_delete_resource());

  bool refused = false;
  try {
    numbers.reserve(8 * MiB);
  } catch (const std::bad_alloc &error) {
    refused = strstr(error.what(), "budget");
  }
  CHECK(refused && numbers[999] == 999);
}

TEST(an_exception_unpins_what_its_scope_held) {
  std::vector<char> memory(64 * KiB);
  const auto status = thrown_by([&] {
    const hostpin::registration pinned(device(), memory.data(), memory.size());
    CHECK(device().query(memory.data()) == pinned.state() &&
          pinned.state() != HOSTPIN_STATE_PAGEABLE);
    hostpin::accelerator::open("acme");
  });
  CHECK(status == HOSTPIN_ERROR_UNKNOWN_DRIVER &&
        device().query(memory.data()) == HOSTPIN_STATE_PAGEABLE);
}

SIMULATOR_TEST(a_region_that_cannot_close_yet_stays_usable) {
  auto backing = HOSTPIN_INIT(hostpin_backing);
  backing.len = 64 * KiB;
  hostpin::region region(device(), backing);
  const hostpin::stream stream(device());
  const hostpin::device_buffer on_device(device(), region.size());
  sim_set("hold:all");
  auto copy =
      stream.upload(memset(region.data(), 7, region.size()), on_device.address(), region.size());
  stream.keep(region.data());
  CHECK(!copy.is_done() && thrown_by([&] { region.close(); }) == HOSTPIN_ERROR_IN_USE);
  CHECK(region.chunks(device()).at(0).len == 64 * KiB);
  sim_set("release:all");
  copy.wait();
  stream.synchronize();
  region.close();
  CHECK(copy.is_done() && !region.data() && device_holds(on_device.address(), 64 * KiB, 7));
}

TEST(a_region_tells_its_size_and_state_as_they_are_now) {
  auto options = HOSTPIN_INIT(hostpin_pin_options);
  options.background = HOSTPIN_ON, options.max_size = MiB;
  const hostpin::region region(device(), HOSTPIN_INIT(hostpin_backing), &options);
  CHECK(region.size() == 0 && region.state() == HOSTPIN_STATE_PAGEABLE);
  region.grow(64 * KiB);
  CHECK(region.wait_ready() && region.size() == 64 * KiB && region.ready_bytes() == 64 * KiB &&
        region.state() != HOSTPIN_STATE_PAGEABLE);
}

SIMULATOR_TEST(a_copy_in_doubt_throws_the_means_to_wait) {
  const auto buffer = hostpin::pool(device()).alloc(KiB);
  const size_t on_device = sim.alloc_device(KiB);
  sim_set("hold:all,fail:event_record=unknown,fail:stream_sync=unknown");
  try {
    hostpin::stream::borrow(device(), nullptr)
        .upload(memset(buffer.data(), 7, KiB), on_device, KiB);
  } catch (const hostpin::transfer_in_doubt &doubt) {
    sim_set("clear_faults,release:all");
    doubt.wait();
  }
  CHECK(device_holds(on_device, KiB, 7));
}
