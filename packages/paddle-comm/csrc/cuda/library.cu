// The host's side: sets up the regions, and launches the kernels.
#include "library.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

#include "kernels.h"

using namespace paddle_comm::gpu;

struct PcEndpoint {
  int device;
  Team team;
  uint64_t* fault;  // the host's address of team.host_fault
  uint32_t launches;
  cudaEvent_t done;  // follows the last launch outside a capture
  cudaStream_t last_stream;
};

namespace {

struct Address {
  cudaIpcMemHandle_t handle;
  char bus[32];
  Geometry geometry;
};
static_assert(sizeof(Address) <= kPcAddressBytes);

using Kernel = void (*)(Launch);
// The reductions are indexed by dtype. The transpose only moves bytes, so it serves every dtype.
const Kernel kKernels[] = {reduce<Float32>, reduce<Float16>, reduce<BFloat16>, transpose};
constexpr int kTransposeKernel = 3;

// A smaller allocation would share its IPC handle with its neighbours.
constexpr size_t kPageBytes = 2 << 20;

void require(bool ok, const char* message) {
  if (!ok) throw std::runtime_error(message);
}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("cannot ") + action + ": " + cudaGetErrorString(status));
}

// Runs `action`, and returns null or the message of its exception.
template <class Action>
const char* catch_error(Action action) {
  static thread_local std::string cause;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    cause = error.what();
    return cause.c_str();
  }
}

void throw_if_failed(const PcEndpoint& self) {
  const Fault fault{__atomic_load_n(self.fault, __ATOMIC_ACQUIRE)};
  if (fault.word == 0) return;
  const auto name = [&](uint32_t rank) {
    return "rank " + std::to_string(self.team.global_ranks[rank]);
  };
  throw std::runtime_error(name(fault.reporter()) + " found that " + name(fault.culprit()) + " " +
                           describe(fault.cause()));
}

// The signature includes the launch's number, so that ranks detect two calls of one shape that run
// in different orders.
uint32_t signature_of(const Work& work, uint32_t dtype, uint32_t number) {
  uint64_t mixed = 0;
  for (const uint32_t part :
       {uint32_t(work.kind), dtype, work.shots, work.rows, work.row_bytes, number}) {
    mixed = (mixed + part + 1) * 0x9e3779b97f4a7c15;
    mixed ^= mixed >> 32;
  }
  return static_cast<uint32_t>(mixed);
}

// A lane serves one launch at a time, so a launch on a new stream waits for the last one. A capture
// cannot wait for outside work. There the order is the caller's duty, and the lanes check it.
void enqueue(PcEndpoint& self, cudaStream_t stream, Kernel kernel, Launch launch) {
  check(cudaSetDevice(self.device), "select the GPU");
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture), "query the stream");
  const bool is_eager = capture == cudaStreamCaptureStatusNone;
  if (is_eager && stream != self.last_stream) {
    check(cudaStreamWaitEvent(stream, self.done, 0), "order two streams");
  }
  const Geometry& geometry = self.team.geometry;
  const dim3 blocks(launch.work.blocks(geometry)), threads(geometry.threads);
  void* arguments[] = {&launch};
  check(cudaLaunchKernel(kernel, blocks, threads, arguments, 0, stream), "launch a collective");
  if (is_eager) {
    check(cudaEventRecord(self.done, stream), "record an event");
    self.last_stream = stream;
  }
}

}  // namespace

PC_API pc_create(PcEndpoint** created, int device, int rank, int size, const int* global_ranks,
                 int lanes, int threads, int lane_bytes) {
  return catch_error([&] {
    require(2 <= size && size <= int{kMaxRanks} && 0 <= rank && rank < size,
            "the kernels need 2 to 8 ranks");
    require(0 < lanes && lanes <= int{kMaxLanes} && 0 < threads && threads <= int{kMaxThreads} &&
                (threads & (threads - 1)) == 0 && size * int{kPackBytes} <= lane_bytes &&
                lane_bytes <= 1 << 24,
            "the kernels cannot run with these lanes, threads and bytes");
    auto self = std::make_unique<PcEndpoint>();
    Team& team = self->team;
    self->device = device;
    team.geometry = {uint32_t(size), uint32_t(lanes), uint32_t(threads),
                     uint32_t(lane_bytes / size) / kPackBytes};
    team.rank = rank;
    std::copy(global_ranks, global_ranks + size, team.global_ranks);

    check(cudaSetDevice(device), "select the GPU");
    // CUDA would load each kernel at its first launch, which can wait for a kernel that is
    // spinning.
    for (const Kernel kernel : kKernels) {
      cudaFuncAttributes attributes;
      check(cudaFuncGetAttributes(&attributes, kernel), "load the kernels");
    }
    void *region, *fault, *mapped;
    const size_t pages = (team.geometry.region_bytes() + kPageBytes - 1) / kPageBytes;
    check(cudaMalloc(&region, pages * kPageBytes), "allocate GPU memory");
    check(cudaMemset(region, 0, sizeof(Region)), "clear GPU memory");
    check(cudaDeviceSynchronize(), "clear GPU memory");  // before any peer can write to it
    check(cudaHostAlloc(&fault, sizeof(uint64_t), cudaHostAllocMapped), "allocate pinned memory");
    check(cudaHostGetDevicePointer(&mapped, fault, 0), "map pinned memory");
    check(cudaEventCreateWithFlags(&self->done, cudaEventDisableTiming), "create an event");
    team.regions[rank] = static_cast<Region*>(region);
    team.host_fault = static_cast<uint64_t*>(mapped);
    self->fault = static_cast<uint64_t*>(fault);
    *self->fault = 0;
    *created = self.release();
  });
}

PC_API pc_address(PcEndpoint* self, void* address) {
  return catch_error([&] {
    Address ours{};
    ours.geometry = self->team.geometry;
    check(cudaSetDevice(self->device), "select the GPU");
    check(cudaIpcGetMemHandle(&ours.handle, self->team.regions[self->team.rank]),
          "share GPU memory");
    check(cudaDeviceGetPCIBusId(ours.bus, sizeof ours.bus, self->device), "identify the GPU");
    std::memcpy(address, &ours, sizeof ours);
  });
}

PC_API pc_connect(PcEndpoint* self, int peer, const void* address) {
  return catch_error([&] {
    Team& team = self->team;
    Address theirs;
    std::memcpy(&theirs, address, sizeof theirs);
    require(uint32_t(peer) < team.geometry.ranks && !team.regions[peer],
            "the peer is out of range, or already connected");
    require(std::memcmp(&theirs.geometry, &team.geometry, sizeof(Geometry)) == 0,
            "a peer runs another version of paddle-comm");
    check(cudaSetDevice(self->device), "select the GPU");
    // If this process cannot see the peer's GPU, opening the handle is the test.
    int device, reachable = 1;
    if (cudaDeviceGetByPCIBusId(&device, theirs.bus) == cudaSuccess && device != self->device) {
      check(cudaDeviceCanAccessPeer(&reachable, self->device, device), "query peer access");
    }
    const std::string name = "rank " + std::to_string(team.global_ranks[peer]);
    require(reachable, ("the GPU has no peer access to that of " + name).c_str());
    void* region;
    check(cudaIpcOpenMemHandle(&region, theirs.handle, cudaIpcMemLazyEnablePeerAccess),
          ("open the GPU memory of " + name).c_str());
    team.regions[peer] = static_cast<Region*>(region);
  });
}

PC_API pc_connect_local(PcEndpoint* self, const PcEndpoint* peer) {
  self->team.regions[peer->team.rank] = peer->team.regions[peer->team.rank];
  return nullptr;
}

PC_API pc_set_deadline(PcEndpoint* self, double seconds, int traps) {
  return catch_error([&] {
    require(seconds > 0, "the timeout must be positive");
    self->team.timeout_ns = static_cast<int64_t>(std::min(seconds, 1e9) * 1e9);
    self->team.traps = traps;
  });
}

PC_API pc_launch(PcEndpoint* self, void* stream, int kind, int dtype, int shots, void* tensor,
                 void* other, const void* weight, int64_t rows, int64_t columns, double epsilon) {
  return catch_error([&] {
    throw_if_failed(*self);
    const Team& team = self->team;
    const auto end = team.regions + team.geometry.ranks;
    require(std::find(team.regions, end, nullptr) == end, "not every peer is connected");
    require(kAllReduce <= kind && kind <= kTranspose && 0 <= dtype && dtype <= 2 &&
                (shots == 1 || shots == 2),
            "there is no such kernel");
    const int64_t element_bytes = dtype == 0 ? 4 : 2;
    const int64_t most = kMaxBytes / element_bytes / (kind == kTranspose ? team.geometry.ranks : 1);
    require(rows > 0 && columns > 0 && rows <= most / columns,
            "the kernels take tensors of one element to 1 GiB");

    const Work work{Kind(kind),
                    uint32_t(shots),
                    static_cast<char*>(tensor),
                    static_cast<char*>(other),
                    static_cast<const char*>(weight),
                    uint32_t(rows),
                    uint32_t(columns * element_bytes),
                    float(epsilon)};
    const Launch launch{team, work, signature_of(work, dtype, ++self->launches)};
    const Kernel kernel = kKernels[kind == kTranspose ? kTransposeKernel : dtype];
    try {
      enqueue(*self, static_cast<cudaStream_t>(stream), kernel, launch);
    } catch (const std::runtime_error&) {
      throw_if_failed(*self);  // After a trap every CUDA call fails, but with a vaguer message.
      throw;
    }
  });
}

PC_API pc_check(PcEndpoint* self) {
  return catch_error([&] { throw_if_failed(*self); });
}
