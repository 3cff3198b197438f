// Stream capture and graphs. A capture keeps one stream's work, and a launch queues it again. The
// rules are those of "Prohibited and Unhandled Operations" in the CUDA C++ Programming Guide, and
// of cudaThreadExchangeStreamCaptureMode in the CUDA Runtime API.
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/emulator/emulator.hpp"

using namespace emulator;

struct CUgraph_st {
  int device = 0;
  std::vector<Work> nodes;
  int64_t launches = 0;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

struct Capture {
  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  CUgraph_st graph;
  bool invalidated = false;
};

struct Captures {
  std::mutex mutex;
  std::map<cudaStream_t, Capture> by_stream;
  unsigned long long last_id = 0;
};

// Never destroyed, since LibTorch's static destructors still call CUDA.
Captures& captures() {
  static Captures& one = *new Captures;
  return one;
}

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

/// Invalidates the captures that forbid a call, and returns that call's error.
template <class Forbids>
cudaError_t refuse_if(const Forbids& forbids) {
  const std::scoped_lock lock(captures().mutex);
  bool refused = false;
  for (auto& [stream, capture] : captures().by_stream) {
    if (forbids(stream, capture)) refused = capture.invalidated = true;
  }
  return refused ? report(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

}  // namespace

bool emulator::is_capturing(cudaStream_t stream) {
  const std::scoped_lock lock(captures().mutex);
  return captures().by_stream.contains(stream);
}

bool emulator::capture(cudaStream_t stream, Work& work) {
  const std::scoped_lock lock(captures().mutex);
  const auto found = captures().by_stream.find(stream);
  if (found == captures().by_stream.end()) return false;
  if (work.eager) fail(work.name + " in a capture is not emulated");
  found->second.graph.nodes.push_back(std::move(work));
  return true;
}

bool emulator::capture_launches(int64_t launches) {
  const std::scoped_lock lock(captures().mutex);
  for (auto& [stream, capture] : captures().by_stream) {
    if (capture.thread != std::this_thread::get_id()) continue;
    capture.graph.launches += launches;
    return true;
  }
  return false;
}

cudaError_t emulator::refuse_unsafe_call() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  return refuse_if([](cudaStream_t /*stream*/, const Capture& capture) {
    return capture.thread == std::this_thread::get_id()
               ? capture.mode != cudaStreamCaptureModeRelaxed
               : capture.mode == cudaStreamCaptureModeGlobal &&
                     thread_mode == cudaStreamCaptureModeGlobal;
  });
}

cudaError_t emulator::refuse_wait_for(cudaStream_t awaited) {
  const cudaError_t error = refuse_if([&](cudaStream_t stream, const Capture& capture) {
    return awaited != nullptr ? stream == awaited : capture.graph.device == current_device();
  });
  return error != cudaSuccess ? error : refuse_unsafe_call();
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (stream <= cudaStreamLegacy) return report(cudaErrorStreamCaptureUnsupported);
  stream = resolve(stream);
  const int device = device_of(stream);
  const std::scoped_lock lock(captures().mutex);
  const Capture begun{++captures().last_id, mode, std::this_thread::get_id(), {device}};
  return captures().by_stream.emplace(stream, begun).second ? cudaSuccess
                                                            : report(cudaErrorIllegalState);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  stream = resolve(stream);
  const std::scoped_lock lock(captures().mutex);
  const auto ended = captures().by_stream.extract(stream);
  if (ended.empty()) return report(cudaErrorIllegalState);
  Capture& capture = ended.mapped();
  if (capture.mode != cudaStreamCaptureModeRelaxed && capture.thread != std::this_thread::get_id())
    return report(cudaErrorStreamCaptureWrongThread);
  if (capture.invalidated) return report(cudaErrorStreamCaptureInvalidated);
  *graph = new CUgraph_st(std::move(capture.graph));
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  if (graph != nullptr || dependencies != nullptr) fail("a capture's nodes are not emulated");
  stream = resolve(stream);
  const std::scoped_lock lock(captures().mutex);
  const auto found = captures().by_stream.find(stream);
  *status = found == captures().by_stream.end() ? cudaStreamCaptureStatusNone
            : found->second.invalidated         ? cudaStreamCaptureStatusInvalidated
                                                : cudaStreamCaptureStatusActive;
  if (id != nullptr && *status == cudaStreamCaptureStatusActive) *id = found->second.id;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes != nullptr) fail("a graph's nodes are not emulated");
  *count = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (device_of(stream) != executable->device) fail("a graph is launched on another GPU's stream");
  count("graph_launches");
  count("launches", executable->launches);
  for (const Work& node : executable->nodes) {
    for (const Access& access : node.accesses) {
      if (on_device(access.address) || is_pinned(access.address)) continue;
      fail(node.name + " in a graph uses pinned memory that has been freed");
    }
    enqueue(stream, node);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

}  // extern "C"
