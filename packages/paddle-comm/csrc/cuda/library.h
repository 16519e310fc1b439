// The kernels' C interface, of pointers and a stream, so that it needs no framework.
//
// Each function returns null on success, or an error message that stays valid until the thread's
// next call.
#pragma once

#include <cstdint>

#define PC_API extern "C" __attribute__((visibility("default"))) const char*

// One rank's endpoint. It lives as long as the process: CUDA forbids freeing memory that a peer has
// open, and a captured graph may hold its addresses.
struct PcEndpoint;

constexpr int kPcAddressBytes = 128;

// `global_ranks` has `size` entries, for messages. A launch has at most `lanes`
// blocks of `threads`, each of which receives at most `lane_bytes` a round.
PC_API pc_create(PcEndpoint** created, int device, int rank, int size, const int* global_ranks,
                 int lanes, int threads, int lane_bytes);
// Writes the IPC address with which another process connects to this endpoint.
PC_API pc_address(PcEndpoint* self, void* address);
PC_API pc_connect(PcEndpoint* self, int peer, const void* address);
// Connects a peer in this process and on this GPU, whose IPC handle CUDA would reject.
PC_API pc_connect_local(PcEndpoint* self, const PcEndpoint* peer);
// Applies to later launches. Without `traps`, a fault shows only in pc_check, once the stream is
// done.
PC_API pc_set_deadline(PcEndpoint* self, double seconds, int traps);

// Queues a collective, and does not wait. `kind` is as in layout.h, and `dtype` counts float32,
// float16 and bfloat16 from 0.
PC_API pc_launch(PcEndpoint* self, void* stream, int kind, int dtype, int shots, void* tensor,
                 void* other, const void* weight, int64_t rows, int64_t columns, double epsilon);
// Returns the fault that a kernel has recorded, if any. It makes no CUDA call.
PC_API pc_check(PcEndpoint* self);
