// Pinned host memory, by CUDA's rules and with its error codes.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include "streams.h"

namespace sim {

inline auto& pinned = *new std::map<const char*, size_t>;

inline bool is_pinned(const void* pointer, size_t size) {
  std::lock_guard lock(mutex);
  auto* data = static_cast<const char*>(pointer);
  auto after = pinned.upper_bound(data);
  return after != pinned.begin() && data + size <= std::prev(after)->first + std::prev(after)->second;
}

inline bool is_mapped(const char* data, size_t size) {
  const size_t skew = reinterpret_cast<uintptr_t>(data) % getpagesize();
  return msync(const_cast<char*>(data) - skew, size + skew, MS_ASYNC) == 0;
}

inline int64_t host_register(int64_t address, int64_t size) {
  std::lock_guard lock(mutex);
  use_context();
  at::globalContext().lazyInitDevice(kSim);  // or `is_pinned()` would not ask
  auto* data = reinterpret_cast<const char*>(address);
  if (size == 0 || !is_mapped(data, size)) return 1;
  for (const auto& [other, other_size] : pinned)
    if (overlap(data, size, other, other_size)) return 712;
  pinned[data] = size;
  return 0;
}

inline int64_t host_unregister(int64_t address) {
  std::lock_guard lock(mutex);
  auto found = pinned.find(reinterpret_cast<const char*>(address));
  if (found == pinned.end()) return 713;
  if (!is_mapped(found->first, found->second)) note_fault("host memory was unmapped while it was pinned");
  withdraw(found->first, found->second, "host memory was unpinned with a copy in flight");
  pinned.erase(found);
  return 0;
}

// For `pin_memory()`. torch's own keeps a freed block until its copies are done.
struct PinnedAllocator final : at::Allocator {
  at::DataPtr allocate(size_t size) override {
    void* data = std::aligned_alloc(64, size / 64 * 64 + 64);
    host_register(reinterpret_cast<int64_t>(data), std::max<size_t>(size, 1));
    return {data, data, release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  static void release(void* data) {
    land_all();
    host_unregister(reinterpret_cast<int64_t>(data));
    std::free(data);
  }
};

}  // namespace sim
