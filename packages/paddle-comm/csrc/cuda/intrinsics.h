// The few functions that compile only for a GPU. The tests' CUDA emulation defines its own, so
// every other file of this folder also compiles for the host.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#define DEVICE_INLINE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ inline

#ifdef __CUDACC__
namespace paddle_comm::gpu {

// The scope `sys` includes the other GPUs and the host.
DEVICE_INLINE uint64_t load_acquire(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

DEVICE_INLINE void store_release(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

// Use this only on this GPU's own memory, since PCIe has no atomics between peers.
DEVICE_INLINE uint64_t swap_acquire(uint64_t* word, uint64_t value) {
  uint64_t old;
  asm volatile("atom.acquire.sys.exch.b64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(word), "l"(value)
               : "memory");
  return old;
}

DEVICE_INLINE int64_t nanoseconds() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) : : "memory");
  return now;
}

DEVICE_INLINE void between_polls() {}

template <int kCount>
DEVICE_INLINE float* block_floats() {
  __shared__ float floats[kCount];
  return floats;
}

}  // namespace paddle_comm::gpu
#endif
