// Emulates as much of CUDA as csrc/cuda uses, so that the kernels' own source runs on a CPU.
//
// Each GPU thread is a host thread. A stream is a chain of tasks, but the null stream runs its work
// at once. GPU memory is a memfd, which another process opens through /proc. Streams share no
// lock, so ThreadSanitizer sees no order between ranks but that of the kernels' flags.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <future>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#define __host__
#define __device__
#define __global__ inline
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

// The device's side.

struct dim3 {
  unsigned x;
  dim3(unsigned count = 1) : x(count) {}
};
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host_cuda {

struct Block {
  pthread_barrier_t barrier;
  std::atomic<unsigned> last_true_vote{0};
  float floats[1024];
};
inline thread_local Block* block;
inline thread_local unsigned votes;
inline std::atomic<bool> trapped;

}  // namespace host_cuda

inline void __syncthreads() { pthread_barrier_wait(&host_cuda::block->barrier); }
inline int __syncthreads_or(int vote) {
  using namespace host_cuda;
  ++votes;
  if (vote) block->last_true_vote.store(votes, std::memory_order_relaxed);
  __syncthreads();
  // No kernel votes again after a true vote, but a quick thread may cast the next one already.
  return block->last_true_vote.load(std::memory_order_relaxed) == votes;
}
inline void __threadfence_system() {}
inline void __trap() {
  std::fflush(stdout);
  host_cuda::trapped.store(true, std::memory_order_relaxed);
}
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) {  // with the NaN that a GPU's arithmetic gives
  return std::isnan(value) ? 0x7fffffff : __builtin_bit_cast(uint32_t, value);
}

namespace paddle_comm::gpu {

inline uint64_t load_acquire(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
inline void store_release(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
inline uint64_t swap_acquire(uint64_t* word, uint64_t value) {
  return __atomic_exchange_n(word, value, __ATOMIC_ACQUIRE);
}
inline int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
inline void between_polls() { usleep(200); }
template <int kCount>
float* block_floats() {
  return host_cuda::block->floats;
}

}  // namespace paddle_comm::gpu

// The host's side.

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorLaunchFailure };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum {
  cudaEventDisableTiming,
  cudaHostAllocMapped,
  cudaIpcMemLazyEnablePeerAccess,
  cudaMemcpyDefault,
  cudaStreamCaptureModeGlobal,
  cudaStreamNonBlocking,
};
struct cudaFuncAttributes {};
struct cudaIpcMemHandle_t {
  char path[56];
  size_t bytes;
};

namespace host_cuda {

using Task = std::function<void()>;
using Graph = std::vector<Task>;
using Done = std::shared_future<void>;

struct Stream {
  Done tail;
  Graph* capture = nullptr;
};

inline std::map<void*, cudaIpcMemHandle_t> allocations;

// After a trap, as on a GPU, no work runs and every call fails.
inline cudaError_t status(bool ok = true) {
  if (trapped.load(std::memory_order_relaxed)) return cudaErrorLaunchFailure;
  return ok ? cudaSuccess : cudaErrorInvalidValue;
}

inline void wait_for(const Done& done) {
  if (done.valid()) done.wait();
}

inline cudaError_t submit(Stream* stream, Task task) {
  if (status() != cudaSuccess) return status();
  if (!stream) {
    task();
  } else if (stream->capture) {
    stream->capture->push_back(task);
  } else {
    stream->tail = std::async(std::launch::async, [before = stream->tail, task]() mutable {
      wait_for(std::exchange(before, {}));
      if (status() == cudaSuccess) task();
    });
  }
  return cudaSuccess;
}

inline void run_grid(dim3 blocks, dim3 threads, const Task& kernel) {
  std::vector<Block> states(blocks.x);
  std::vector<std::thread> running;
  for (unsigned b = 0; b < blocks.x; ++b) {
    pthread_barrier_init(&states[b].barrier, nullptr, threads.x);
    for (unsigned t = 0; t < threads.x; ++t) {
      running.emplace_back([&, b, t] {
        threadIdx = t, blockIdx = b, blockDim = threads, gridDim = blocks, block = &states[b];
        kernel();
      });
    }
  }
  for (auto& thread : running) thread.join();
  for (auto& state : states) pthread_barrier_destroy(&state.barrier);
}

inline cudaError_t map(void** pointer, int fd, size_t bytes) {
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  return status(*pointer != MAP_FAILED);
}

}  // namespace host_cuda

using cudaStream_t = host_cuda::Stream*;
using cudaEvent_t = host_cuda::Done*;
using cudaGraph_t = host_cuda::Graph*;
using cudaGraphExec_t = host_cuda::Graph*;

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "unspecified launch failure" : "invalid argument";
}

inline cudaError_t cudaSetDevice(int) { return host_cuda::status(); }
inline cudaError_t cudaDeviceSynchronize() { return host_cuda::status(); }
inline cudaError_t cudaDeviceGetPCIBusId(char* bus, int length, int device) {
  return host_cuda::status(std::snprintf(bus, length, "%d", device) < length);
}
inline cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* bus) {
  return host_cuda::status(std::sscanf(bus, "%d", device) == 1);
}
// Devices have peer access within each group of eight.
inline cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = device / 8 == peer / 8;
  return host_cuda::status();
}

inline cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const int fd = memfd_create("device", MFD_CLOEXEC);
  if (ftruncate(fd, bytes) != 0 || host_cuda::map(pointer, fd, bytes) != cudaSuccess) {
    return host_cuda::status(false);
  }
  std::memset(*pointer, 0xa5, std::min<size_t>(bytes, 1 << 16));  // CUDA does not clear it either
  cudaIpcMemHandle_t& handle = host_cuda::allocations[*pointer];
  std::snprintf(handle.path, sizeof handle.path, "/proc/%d/fd/%d", getpid(), fd);
  handle.bytes = bytes;
  return cudaSuccess;
}
inline cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  *handle = host_cuda::allocations.at(pointer);
  return host_cuda::status();
}
inline cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, int) {
  return host_cuda::map(pointer, open(handle.path, O_RDWR | O_CLOEXEC), handle.bytes);
}
inline cudaError_t cudaHostAlloc(void** pointer, size_t bytes, int) {
  return host_cuda::status((*pointer = std::malloc(bytes)));
}
inline cudaError_t cudaHostGetDevicePointer(void** mapped, void* pointer, int) {
  return host_cuda::status((*mapped = pointer));
}
inline cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return host_cuda::submit(nullptr, [=] { std::memset(pointer, value, bytes); });
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int) {
  return host_cuda::submit(nullptr, [=] { std::memcpy(to, from, bytes); });
}

inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) {
  return host_cuda::status((*stream = new host_cuda::Stream));
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream) host_cuda::wait_for(stream->tail);
  return host_cuda::status(!stream || !stream->capture);
}
inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* capture) {
  const bool is_active = stream && stream->capture;
  *capture = is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return host_cuda::status();
}

// Events are refused in a capture, where CUDA gives them another meaning.
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  return host_cuda::status((*event = new host_cuda::Done));
}
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = stream ? stream->tail : host_cuda::Done();
  return host_cuda::status(!stream || !stream->capture);
}
inline cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int) {
  if (stream && stream->capture) return host_cuda::status(false);
  return host_cuda::submit(stream, [done = *event] { host_cuda::wait_for(done); });
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return host_cuda::status();
}
template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 blocks, dim3 threads, void** arguments,
                             size_t, cudaStream_t stream) {
  const Argument argument = *static_cast<Argument*>(arguments[0]);
  return host_cuda::submit(
      stream, [=] { host_cuda::run_grid(blocks, threads, [&] { kernel(argument); }); });
}

inline cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
  return host_cuda::status((stream->capture = new host_cuda::Graph));
}
inline cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return host_cuda::status((*graph = std::exchange(stream->capture, nullptr)));
}
inline cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph, int) {
  return host_cuda::status((*made = graph));
}
inline cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return host_cuda::status(); }
inline cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (const auto& task : *graph) host_cuda::submit(stream, task);
  return host_cuda::status();
}
