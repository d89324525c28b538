// The host part of PyTorch's memory snapshots, which came with 2.14.
//
// PyTorch's format has one block to a segment, so each live block is reported as a segment that
// begins and ends with it. Idle memory has no place there.

#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include <map>

namespace {

// What a tensor's storage keeps of its block, so that a free can be counted without a search.
struct Block {
  void* start;
  size_t len;
#ifdef HOSTPIN_SNAPSHOTS
  c10::MempoolId_t pool;
  std::shared_ptr<c10::GatheredContext> context;
  // Its place among the live blocks.
  size_t list, index;
#endif
};

#ifndef HOSTPIN_SNAPSHOTS

class WithHistory : public at::HostAllocator {
 protected:
  bool is_history_enabled() const { return false; }
  void note_allocated(Block&, c10::MempoolId_t) {}
  void trace_free(const Block&) {}
  void forget(Block&) {}
};

#else

class WithHistory : public at::HostAllocator {
  using Level = c10::CachingDeviceAllocator::RecordContext;
  using Entry = c10::CachingDeviceAllocator::TraceEntry;
  using Gather = c10::CachingDeviceAllocator::CreateContextFn;

 public:
  void record_history(bool enabled, Gather gather, size_t most, Level level, bool clear) override {
    if (enabled) {
      gather_ = gather;
      entries_.setMaxEntries(most);
    }
    level_ = enabled ? level : Level::NEVER;
    enabled_ = enabled;
    if (clear) {
      entries_.clear();
    }
  }

  bool is_history_enabled() const override { return enabled_; }

  std::vector<at::HostSegmentInfo> get_segments() override {
    std::vector<at::HostSegmentInfo> segments;
    for (auto& list : live_) {
      std::lock_guard lock(list.mutex);
      for (const Block* block : list.blocks) {
        describe(*block, segments.emplace_back());
      }
    }
    return segments;
  }

  std::vector<Entry> get_traces() override {
    std::vector<Entry> entries;
    entries_.getEntries(entries);
    const auto nanoseconds = clock_.makeConverter();
    for (auto& entry : entries) {
      entry.time_.t_ = nanoseconds(entry.time_.approx_t_) / 1000;
    }
    return entries;
  }

  // PyTorch reports calls of its own cudaHostRegister through these two.
  void record_external_register(void* start, size_t len) override {
    if (enabled_) {
      record_external_unregister(start);
      auto block = std::make_unique<Block>(Block{start, len});
      note_allocated(*block, {0, 0});
      std::lock_guard lock(external_mutex_);
      external_[start] = std::move(block);
    }
  }

  void record_external_unregister(void* start) override {
    std::unique_lock lock(external_mutex_);
    auto found = external_.extract(start);
    lock.unlock();
    if (found) {
      trace_free(*found.mapped());
      forget(*found.mapped());
    }
  }

 protected:
  // A snapshot shows the blocks from before the recording too, so this runs for every block.
  void note_allocated(Block& block, c10::MempoolId_t pool) {
    static std::atomic<size_t> threads = 0;
    thread_local const size_t own = threads++ % kLists;
    block.pool = pool;
    if (enabled_) {
      block.context = context_from(Level::STATE);
      trace(block, {Entry::SEGMENT_ALLOC, Entry::ALLOC}, block.context);
    }
    auto& list = live_[block.list = own];
    std::lock_guard lock(list.mutex);
    block.index = list.blocks.size();
    list.blocks.push_back(&block);
  }

  void trace_free(const Block& block) {
    const auto context = context_from(Level::ALL);
    trace(block, {Entry::FREE_REQUESTED, Entry::FREE_COMPLETED, Entry::SEGMENT_FREE},
          context ? context : block.context);
  }

  void forget(Block& block) {
    auto& list = live_[block.list];
    std::lock_guard lock(list.mutex);
    list.blocks.back()->index = block.index;
    list.blocks[block.index] = list.blocks.back();
    list.blocks.pop_back();
  }

 private:
  // Threads have lists of their own, as far as these go, so that they do not contend.
  static constexpr size_t kLists = 32;

  struct alignas(128) List {
    std::mutex mutex;
    std::vector<Block*> blocks;
  };

  static void describe(const Block& block, auto& segment) {
    segment.address = reinterpret_cast<size_t>(block.start);
    segment.size = block.len;
    if constexpr (requires { segment.requested_size; }) {
      segment.requested_size = block.len;
    }
    segment.allocated = segment.active = true;
    segment.owner_private_pool_id = block.pool;
    segment.context_when_allocated = block.context;
  }

  // This may take the GIL, so no lock may be held.
  std::shared_ptr<c10::GatheredContext> context_from(Level least) const {
    return level_ >= least ? gather_.load()() : nullptr;
  }

  void trace(const Block& block, std::initializer_list<Entry::Action> actions,
             const std::shared_ptr<c10::GatheredContext>& context) {
    if (!enabled_) {
      return;
    }
    for (const auto action : actions) {
      entries_.insertEntries(Entry(action, /*device=*/-1, reinterpret_cast<size_t>(block.start),
                                   block.len, /*stream=*/nullptr, block.pool,
                                   c10::getApproximateTime(),
                                   level_ >= Level::ALLOC ? context : nullptr));
    }
  }

  std::atomic<bool> enabled_ = false;
  std::atomic<Level> level_ = Level::NEVER;
  std::atomic<Gather> gather_ = nullptr;
  c10::RingBuffer<Entry> entries_;
  c10::ApproximateClockToUnixTimeConverter clock_;
  std::array<List, kLists> live_;
  std::mutex external_mutex_;
  std::map<void*, std::unique_ptr<Block>> external_;
};

#endif

}  // namespace
