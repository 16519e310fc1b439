// The CUDA calls that the tests need, in place of a framework. Each returns null, or CUDA's error.
#include <cuda_runtime.h>

#include "cuda/library.h"

namespace {

const char* error_message(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

PC_API test_allocate(void** pointer, size_t bytes) {
  return error_message(cudaMalloc(pointer, bytes));
}

// A copy from pageable memory can return before it lands, and the tests' streams would not wait.
PC_API test_copy(void* to, const void* from, size_t bytes) {
  const cudaError_t status = cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
  return error_message(status == cudaSuccess ? cudaStreamSynchronize(nullptr) : status);
}

PC_API test_new_stream(cudaStream_t* stream) {
  return error_message(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking));
}

PC_API test_wait(cudaStream_t stream) { return error_message(cudaStreamSynchronize(stream)); }

PC_API test_begin_capture(cudaStream_t stream) {
  return error_message(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
}

PC_API test_end_capture(cudaStream_t stream, cudaGraphExec_t* executable) {
  cudaGraph_t graph;
  cudaError_t status = cudaStreamEndCapture(stream, &graph);
  if (status == cudaSuccess) status = cudaGraphInstantiateWithFlags(executable, graph, 0);
  return error_message(status == cudaSuccess ? cudaGraphUpload(*executable, stream) : status);
}

PC_API test_replay(cudaGraphExec_t graph, cudaStream_t stream) {
  return error_message(cudaGraphLaunch(graph, stream));
}
