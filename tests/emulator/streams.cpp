// Streams and events. A stream is lazy: it runs nothing until the host, or a stream that waits for
// it, asks. So a missing wait gives stale values, as on a busy GPU.
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/emulator/races.hpp"

using namespace emulator;

struct CUstream_st {
  size_t id = 0;
  int device = 0;
  int priority = 0;
  std::deque<Work> queue;
  uint64_t queued = 0;
  uint64_t wanted = 0;
  uint64_t done = 0;
  std::condition_variable asked;
  std::condition_variable progressed;
  Clock clock;
};

struct CUevent_st {
  struct Point {
    cudaStream_t stream = nullptr;
    uint64_t position = 0;
    Clock clock;
    std::chrono::steady_clock::time_point time;
  };
  int device = 0;
  bool timed = false;
  std::shared_ptr<Point> point;  // of its latest recording
};

namespace {

using Lock = std::unique_lock<std::mutex>;

struct Streams {
  std::mutex mutex;
  std::vector<cudaStream_t> all;
  std::map<int, cudaStream_t> defaults;
  Clock host;  // one for all threads, which may hide a race but never invents one
  RaceDetector races;
  bool exiting = false;
  int computing = 0;
};

// Never destroyed, since LibTorch's static destructors still call CUDA.
Streams& streams() {
  static Streams& one = *new Streams;
  return one;
}

cudaStream_t make_stream(int device, int priority) {
  return streams().all.emplace_back(new CUstream_st{streams().all.size(), device, priority});
}

void ask(cudaStream_t stream, uint64_t position) {
  if (position <= stream->wanted) return;
  stream->wanted = position;
  stream->asked.notify_one();
}

void await(Lock& lock, cudaStream_t stream, uint64_t position) {
  ask(stream, position);
  stream->progressed.wait(lock, [&] { return stream->done >= position; });
}

void serve(cudaStream_t stream) {
  for (Lock lock(streams().mutex);;) {
    stream->asked.wait(lock, [&] { return stream->done < stream->wanted; });
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    const int computes = !work.eager && !work.accesses.empty() ? 1 : 0;
    if (work.run && !(computes == 1 && streams().exiting)) {
      streams().computing += computes;
      lock.unlock();
      try {
        std::exchange(work.run, nullptr)();
      } catch (const std::exception& error) {
        const std::string text = error.what();
        fail(work.name + ": " + text.substr(0, text.find("\nException raised from")));
      }
      lock.lock();
      streams().computing -= computes;
    }
    ++stream->done;
    stream->progressed.notify_all();
  }
}

/// No CPU operator may run while LibTorch is being destroyed.
void halt() {
  Lock lock(streams().mutex);
  for (streams().exiting = true; streams().computing > 0; lock.lock()) {
    lock.unlock();
    std::this_thread::yield();
  }
}

void push(cudaStream_t stream, Work work) {
  static const bool lazy = setting("LAZY", 1) != 0;
  [[maybe_unused]] static const int registered = std::atexit(halt);
  if (stream->queued == 0) std::thread(serve, stream).detach();
  stream->clock.join(streams().host);
  stream->clock.of(stream->id) = ++stream->queued;
  streams().races.add(stream->id, work, stream->clock, streams().host);
  if (work.eager || !lazy) ask(stream, stream->queued);
  stream->queue.push_back(std::move(work));
}

void synchronize(Lock& lock, cudaStream_t stream) {
  const Clock clock = stream->clock;
  await(lock, stream, stream->queued);
  streams().host.join(clock);
}

cudaError_t query(cudaStream_t stream, uint64_t position, const Clock& clock) {
  ask(stream, position);
  if (stream->done < position) return cudaErrorNotReady;
  streams().host.join(clock);
  return cudaSuccess;
}

}  // namespace

cudaStream_t emulator::resolve(cudaStream_t stream, int device) {
  if (stream > cudaStreamPerThread) return stream;
  const Lock lock(streams().mutex);
  cudaStream_t& standard = streams().defaults[device];
  if (standard == nullptr) standard = make_stream(device, 0);
  return standard;
}

int emulator::device_of(cudaStream_t stream) { return resolve(stream)->device; }

void emulator::enqueue(cudaStream_t stream, Work work) {
  stream = resolve(stream);
  if (capture(stream, work)) return;
  const Lock lock(streams().mutex);
  push(stream, std::move(work));
}

// The host learns nothing from it, since CUDA does not promise that a free waits.
void emulator::synchronize_all_devices() {
  Lock lock(streams().mutex);
  for (cudaStream_t stream : std::vector(streams().all)) await(lock, stream, stream->queued);
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  if (flags != cudaStreamNonBlocking)
    fail("streams that wait for the default stream are not emulated");
  const Lock lock(streams().mutex);
  *stream = make_stream(current_device(), priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = resolve(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  stream = resolve(stream);
  if (const cudaError_t error = refuse_wait_for(stream)) return error;
  const Lock lock(streams().mutex);
  return query(stream, stream->queued, stream->clock);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count("syncs");
  stream = resolve(stream);
  if (const cudaError_t error = refuse_wait_for(stream)) return error;
  Lock lock(streams().mutex);
  synchronize(lock, stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  count("syncs");
  if (const cudaError_t error = refuse_wait_for(nullptr)) return error;
  Lock lock(streams().mutex);
  for (cudaStream_t stream : std::vector(streams().all)) {
    if (stream->device == current_device()) synchronize(lock, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{current_device(), (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  stream = resolve(stream);
  if (is_capturing(stream)) fail("an event in a capture is not emulated");
  if (stream->device != event->device) return report(cudaErrorInvalidResourceHandle);
  const Lock lock(streams().mutex);
  const auto point = event->point = std::make_shared<CUevent_st::Point>();
  push(stream, {"an event", {}, [point] { point->time = std::chrono::steady_clock::now(); }});
  point->stream = stream;
  point->position = stream->queued;
  point->clock = stream->clock;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  static const bool forgets = setting("FORGET_WAITS", 0) != 0;
  stream = resolve(stream);
  if (is_capturing(stream)) return report(cudaErrorStreamCaptureIsolation);
  const Lock lock(streams().mutex);
  const auto point = event->point;
  if (!point || forgets) return cudaSuccess;
  stream->clock.join(point->clock);
  push(stream, {"a wait", {}, [point] {
                  Lock held(streams().mutex);
                  await(held, point->stream, point->position);
                }});
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (const cudaError_t error = refuse_unsafe_call()) return error;
  const Lock lock(streams().mutex);
  const auto& point = event->point;
  return point ? query(point->stream, point->position, point->clock) : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (const cudaError_t error = refuse_unsafe_call()) return error;
  count("syncs");
  Lock lock(streams().mutex);
  if (const auto point = event->point) {
    await(lock, point->stream, point->position);
    streams().host.join(point->clock);
  }
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock(streams().mutex);
  for (cudaEvent_t event : {start, end}) {
    const auto& point = event->point;
    if (!point || !event->timed || start->device != end->device) {
      return report(cudaErrorInvalidResourceHandle);
    }
    if (point->stream->done < point->position) return cudaErrorNotReady;
  }
  *milliseconds =
      std::chrono::duration<float, std::milli>(end->point->time - start->point->time).count();
  return cudaSuccess;
}

}  // extern "C"

STUB(cudaStreamDestroy)
NOT_EMULATED(cudaStreamCreate)
