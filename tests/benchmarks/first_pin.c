// Pins 1 GiB in a new process, and prints how many milliseconds that took. With the argument `bare`
// it uses no library: all cores populate huge pages, taking them in turn, and then mlock is called.

#define _GNU_SOURCE
#include <hostpin.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

// Linux 5.14 has this advice, and older headers lack its name.
enum { POPULATE_WRITE = 23 };

static const size_t HUGE_PAGE = 2 << 20, LEN = 1 << 30;
static char *start;
static size_t next;

static void check(int succeeded, const char *what) {
  if (!succeeded) {
    perror(what);
    exit(1);
  }
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static void *populate(void *unused) {
  const size_t piece = 2 * HUGE_PAGE;
  for (size_t at; (at = __atomic_fetch_add(&next, piece, __ATOMIC_RELAXED)) < LEN;) {
    check(madvise(start + at, piece, POPULATE_WRITE) == 0, "madvise");
  }
  return unused;
}

static void pin_bare(void) {
  char *map = mmap(NULL, LEN + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check(map != MAP_FAILED, "mmap");
  start = map + -(uintptr_t)map % HUGE_PAGE;
  madvise(start, LEN, MADV_HUGEPAGE);

  cpu_set_t allowed;
  check(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
  size_t cores = CPU_COUNT(&allowed), started = 0;
  pthread_t threads[CPU_SETSIZE];
  // This thread works too, and each of the others starts on a core of its own.
  for (int core = 0, own = sched_getcpu(); started < cores - 1; core++) {
    if (core != own && CPU_ISSET(core, &allowed)) {
      cpu_set_t one;
      CPU_ZERO(&one);
      CPU_SET(core, &one);
      pthread_attr_t attributes;
      pthread_attr_init(&attributes);
      pthread_attr_setaffinity_np(&attributes, sizeof one, &one);
      int failure = pthread_create(&threads[started], &attributes, populate, NULL);
      check(failure == 0, "pthread_create");
      started++;
    }
  }
  populate(NULL);
  while (started > 0) {
    pthread_join(threads[--started], NULL);
  }
  check(mlock(start, LEN) == 0, "mlock");
}

static void pin_with(hostpin_accelerator *host) {
  hostpin_backing backing = HOSTPIN_INIT(hostpin_backing);
  hostpin_pin_options options = HOSTPIN_INIT(hostpin_pin_options);
  backing.len = LEN;
  options.policy = HOSTPIN_POLICY_REQUIRE;
  hostpin_region *region;
  hostpin_status status = hostpin_region_create(host, &backing, &options, &region);
  check(status == HOSTPIN_OK, hostpin_last_error());
}

int main(int count, char **arguments) {
  hostpin_accelerator *host = NULL;
  if (count < 2 || strcmp(arguments[1], "bare") != 0) {
    hostpin_status status = hostpin_accelerator_open("host", &host);
    check(status == HOSTPIN_OK, hostpin_last_error());
  }
  double began = now();
  host ? pin_with(host) : pin_bare();
  printf("%f\n", now() - began);
}
