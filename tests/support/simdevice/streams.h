// Streams. The default one works at once; a side stream's uploads land as late as CUDA would allow.
#pragma once
#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "driver.h"

namespace sim {

inline int64_t clock = 0;  // it ticks for each allocation, late copy and event

struct LateCopy {
  int64_t time;
  at::Tensor to, from;  // aliases, which keep neither side's memory alive
};

struct SideStream {
  std::deque<LateCopy> queue;
  int64_t waited_until = 0;  // it comes after all that the default stream had been given by then
};

struct Event {
  c10::StreamId stream;
  int64_t time;
};

inline auto& sides = *new std::map<c10::StreamId, SideStream>;
inline thread_local c10::StreamId current_streams[kCount] = {};
inline std::atomic<bool> streams_ready = false;

inline c10::StreamId current_stream() { return current_streams[current_device()]; }

inline void land(c10::StreamId stream, int64_t until = INT64_MAX) {
  std::lock_guard lock(mutex);
  if (stream == 0) return;
  for (auto& queue = sides[stream].queue; !queue.empty() && queue.front().time <= until; queue.pop_front())
    std::memcpy(queue.front().to.data_ptr(), queue.front().from.data_ptr(), queue.front().to.nbytes());
}

inline void land_all() {
  std::lock_guard lock(mutex);
  for (auto& [stream, _] : sides) land(stream);
}

// This memory is going. Copies that still need it are dropped, and are a fault.
inline void withdraw(const char* data, size_t size, const char* what) {
  auto within = [&](const at::Tensor& t) { return overlap(data, size, static_cast<char*>(t.data_ptr()), t.nbytes()); };
  for (auto& [_, side] : sides)
    if (std::erase_if(side.queue, [&](const LateCopy& copy) { return within(copy.to) || within(copy.from); }))
      note_fault(what);
}

// Work on another card, as torch does it for events and `synchronize`: it ends by setting the old device outright.
struct Visit {
  c10::DeviceIndex before = current_device();
  explicit Visit(c10::DeviceIndex index) {
    set_device(index);
    make_context(index);
  }
  ~Visit() {
    if (before != runtime_device) contexts[before] = true;
    runtime_device = before;
  }
};

// Which of these makes a context, and where, follows torch's CUDAGuardImpl.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return kCount; }
  c10::Device getDevice() const override { return {kSim, current_device()}; }
  void setDevice(c10::Device device) const override { set_device(index_of(device)); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto before = getDevice();
    if (deferred_device >= 0) make_context(index_of(device));
    setDevice(device);
    return before;
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    const auto index = index_of(device);
    deferred_device = contexts[index] ? -1 : index;
    if (contexts[index]) runtime_device = index;
  }
  c10::Stream getStream(c10::Device device) const override {
    if (!streams_ready) make_context(runtime_device);  // the first call asks the driver for its range of priorities
    streams_ready = true;
    return numbered(device, current_streams[index_of(device)]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return numbered(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    use_context();
    static std::atomic<c10::StreamId> made;
    return numbered(device, ++made);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return numbered(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    Visit visit(stream.device_index());
    if (!*event) *event = new Event;
    of(*event) = {stream.id(), ++clock};
  }
  void destroyEvent(void* event, c10::DeviceIndex index) const noexcept override {
    if (event && !context_refused) Visit visit(index);
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (!event) return;
    std::lock_guard lock(mutex);
    Visit visit(stream.device_index());
    synchronizeEvent(event);
    if (stream.id() != 0 && of(event).stream == 0) {
      auto& side = sides[stream.id()];
      side.waited_until = std::max(side.waited_until, of(event).time);
    }
  }
  bool queryEvent(void* event) const override { return !event || done(of(event).stream, of(event).time); }
  bool queryStream(const c10::Stream& stream) const override { return done(stream.id(), INT64_MAX); }
  void synchronizeEvent(void* event) const override {
    if (event) land(of(event).stream, of(event).time);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    c10::DeviceGuard guard(stream.device());
    use_context();
    land(stream.id());
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Visit visit(index);
    use_context();
    land_all();
  }

  static c10::DeviceIndex index_of(c10::Device device) { return device.has_index() ? device.index() : current_device(); }
  static c10::Stream numbered(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kSim, index_of(device)}, id);
  }
  static Event& of(void* event) { return *static_cast<Event*>(event); }
  static bool done(c10::StreamId stream, int64_t time) {
    std::lock_guard lock(mutex);
    return stream == 0 || sides[stream].queue.empty() || sides[stream].queue.front().time > time;
  }
};

}  // namespace sim
