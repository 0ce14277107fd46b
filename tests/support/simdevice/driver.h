// What the simulated device's parts share: its name, one lock, and the context that a process needs on each card.
#pragma once
#include <ATen/ATen.h>

#include <atomic>
#include <mutex>
#include <string>

namespace sim {

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kCount = 3;

// State is never destroyed, as tensors are still being freed at exit.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;
inline std::string& fault = *new std::string;
inline std::atomic<bool> context_refused = false;
inline std::atomic<bool> contexts[kCount];

// Each thread's device as CUDA's runtime has it, and the one that torch has yet to tell it of, for want of a context.
inline thread_local c10::DeviceIndex runtime_device = 0, deferred_device = -1;

inline c10::DeviceIndex current_device() { return deferred_device < 0 ? runtime_device : deferred_device; }

// For a fault that is found where nothing can be raised. As on CUDA, a later call reports it.
inline void note_fault(const char* what) {
  if (fault.empty()) fault = what;
}

// On a full card the failure is no OutOfMemoryError.
inline void make_context(c10::DeviceIndex index) {
  TORCH_CHECK(0 <= index && index < kCount, "sim error: invalid device ordinal");
  TORCH_CHECK(!context_refused, "sim error: out of memory");
  contexts[index] = true;
}

// Since CUDA 12, to change the runtime's device is to make a context there.
inline void set_device(c10::DeviceIndex index) {
  if (index != runtime_device) make_context(index);
  runtime_device = index;
  deferred_device = -1;
}

// Every call that needs a context begins here. It gets one on the runtime's device, whichever it is about.
inline void use_context() {
  std::lock_guard lock(mutex);
  make_context(runtime_device);
  const auto found = std::exchange(fault, "");
  TORCH_CHECK(found.empty(), "sim: ", found);
}

inline bool overlap(const char* one, size_t size, const char* other, size_t other_size) {
  return one < other + other_size && other < one + size;
}

}  // namespace sim
