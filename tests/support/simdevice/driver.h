// What the simulated device's parts share: its name, one lock, and the context that a process needs to use it.
#pragma once
#include <ATen/ATen.h>

#include <atomic>
#include <mutex>
#include <string>

namespace sim {

constexpr auto kSim = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice(kSim, 0);

// State is never destroyed, as tensors are still being freed at exit.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;
inline std::string& fault = *new std::string;
inline std::atomic<bool> context_refused = false;

// For a fault that is found where nothing can be raised. As on CUDA, a later call reports it.
inline void note_fault(const char* what) {
  if (fault.empty()) fault = what;
}

// Every call that would make a CUDA context begins here. On a full card that is no OutOfMemoryError.
inline void use_context() {
  std::lock_guard lock(mutex);
  TORCH_CHECK(!context_refused, "sim error: out of memory");
  const auto found = std::exchange(fault, "");
  TORCH_CHECK(found.empty(), "sim: ", found);
}

inline bool overlap(const char* one, size_t size, const char* other, size_t other_size) {
  return one < other + other_size && other < one + size;
}

}  // namespace sim
