// The device's memory. With a granule it caches as torch's CUDA allocator does: blocks are cut from segments, and
// only a segment with no block in use can go back to the card. Each device has its own cache and totals, and all
// draw on one capacity.
#pragma once
#include <c10/core/CachingDeviceAllocator.h>

#include <set>

#include "streams.h"

namespace sim {

// Processes that share a card map the same one.
struct Card {
  std::atomic<int64_t> capacity, taken;
};

struct Segment {
  size_t size;
  bool small;  // for requests of up to half a granule
  bool cached;
  Card* card;
  c10::DeviceIndex device;
};

struct Pool {
  int64_t used = 0, peak = 0, reserved = 0, peak_reserved = 0;
  std::set<std::pair<size_t, char*>> idle[2];  // by `small`
};

struct Block {
  char* segment;
  size_t size;
  size_t asked = 0;  // 0 while it is free
  int64_t time = 0;
  c10::StreamId stream = 0;
};

struct Allocator final : c10::DeviceAllocator {
  Card own{int64_t{1} << 40, 0};
  Card* card = &own;
  size_t granule = 0;
  Pool pools[kCount];
  std::map<char*, Segment> segments;
  std::map<char*, Block> blocks;

  at::DataPtr allocate(size_t asked) override;

  void release(char* data) {
    std::lock_guard lock(mutex);
    auto block = blocks.find(data);
    withdraw(data, block->second.size, "device memory was freed with a copy in flight");
    const Segment& segment = segments.at(block->second.segment);
    auto& idle = pools[segment.device].idle;
    pools[segment.device].used -= std::exchange(block->second.asked, 0);
    if (!segment.cached) return give_back(data);
    auto joins = [&](auto other) { return !other->second.asked && other->second.segment == block->second.segment; };
    if (auto next = std::next(block); next != blocks.end() && joins(next)) {
      idle[segment.small].erase({next->second.size, next->first});
      block->second.size += next->second.size;
      blocks.erase(next);
    }
    if (block != blocks.begin() && joins(std::prev(block))) {
      auto before = std::prev(block);
      idle[segment.small].erase({before->second.size, before->first});
      before->second.size += block->second.size;
      blocks.erase(std::exchange(block, before));
    }
    idle[segment.small].insert({block->second.size, block->first});
  }

  const Block& block_at(const void* data) {
    return std::prev(blocks.upper_bound(static_cast<char*>(const_cast<void*>(data))))->second;
  }

  void emptyCache(c10::MempoolId_t = {}) override {
    std::lock_guard lock(mutex);
    for (auto& pool : pools)
      for (auto& idle : pool.idle)
        for (auto [size, data] : std::set(idle))
          if (segments.count(data) && segments.at(data).size == size) {
            contexts[runtime_device] = true;  // as cudaFree does
            idle.erase({size, data});
            give_back(data);
          }
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = pools[index].used;
    stats.allocated_bytes[0].peak = pools[index].peak;
    stats.reserved_bytes[0].current = pools[index].reserved;
    stats.reserved_bytes[0].peak = pools[index].peak_reserved;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    c10::DeviceGuard guard(c10::Device(kSim, index));
    use_context();
    return {std::max<int64_t>(card->capacity - card->taken, 0), card->capacity};
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    pools[index].peak = pools[index].used;
    pools[index].peak_reserved = pools[index].reserved;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void recordStream(const at::DataPtr&, c10::Stream) override {}
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool initialized() override { return true; }

 private:
  static size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

  char* take_segment(size_t size, bool small) {
    if (card->taken + int64_t(size) > card->capacity) emptyCache();
    TORCH_CHECK_WITH(OutOfMemoryError, card->taken + int64_t(size) <= card->capacity,
                     "sim out of memory: asked for ", size, " bytes, ", card->capacity - card->taken, " free");
    auto* data = static_cast<char*>(std::aligned_alloc(256, rounded(size, 256)));  // as on CUDA
    segments[data] = {size, small, granule > 0, card, current_device()};
    blocks[data] = {data, size};
    card->taken += size;
    Pool& pool = pools[current_device()];
    pool.peak_reserved = std::max(pool.peak_reserved, pool.reserved += size);
    return data;
  }

  char* cut(size_t size) {
    const bool small = size <= granule / 2;
    auto& idle = pools[current_device()].idle;
    char* data;
    if (auto best = idle[small].lower_bound({size, nullptr}); best != idle[small].end()) {
      data = best->second;
      idle[small].erase(best);
    } else {
      data = take_segment(rounded(size, granule), small);
    }
    Block& block = blocks.at(data);
    if (const size_t rest = block.size - size) {
      blocks[data + size] = {block.segment, rest};
      idle[small].insert({rest, data + size});
      block.size = size;
    }
    return data;
  }

  void give_back(char* data) {
    const Segment segment = segments.at(data);
    segment.card->taken -= segment.size;
    pools[segment.device].reserved -= segment.size;
    segments.erase(data);
    blocks.erase(data);
    std::free(data);
  }
};
inline Allocator& allocator = *new Allocator;

inline at::DataPtr Allocator::allocate(size_t asked) {
  std::lock_guard lock(mutex);
  const c10::Device device(kSim, current_device());
  set_device(device.index());
  use_context();
  streams_ready = true;
  if (asked == 0) return {nullptr, device};
  char* data = granule ? cut(rounded(asked, 256)) : take_segment(asked, false);
  Block& block = blocks.at(data);
  block.asked = asked;
  block.time = ++clock;
  block.stream = current_stream();
  std::memset(data, 0xFF, asked);  // NaN in every float type: unwritten memory shows
  Pool& pool = pools[device.index()];
  pool.peak = std::max(pool.peak, pool.used += asked);
  return {data, data, [](void* pointer) { allocator.release(static_cast<char*>(pointer)); }, device};
}

}  // namespace sim
