// One rank's handle on its host's collectives, as Python sees it.
//
// A collective returns False or None for arguments that the core does not support. Python then
// raises the error, or uses another backend.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "channels.h"
#include "collectives.h"
#include "gil_hooks.h"
#include "paddle_tensor.h"
#include "result_pool.h"

namespace paddle_comm {

class SharedMemory {
 public:
  using Count = std::pair<uint64_t, uint64_t>;  // calls, and bytes
  using Object = nb::handle;

  SharedMemory(PaddleTensors tensors, int rank, std::vector<int> ranks, double timeout,
               const std::string& isa, uint64_t token, int pid, int fd);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  int fd() { return peers().segment().fd(); }
  const char* isa() const { return kernels_.name; }
  std::map<std::string, Count> counts() const;

  bool all_reduce(Object tensor, int op);
  bool all_reduce_rms_norm(Object tensor, Object residual, Object weight, Object epsilon);
  bool reduce(Object tensor, Object destination, int op);
  bool broadcast(Object tensor, Object source);
  bool send(Object tensor, Object destination);
  bool recv(Object tensor, Object source);

  // These return `out`, or a new tensor if that is None. `gather` returns True on the other ranks.
  nb::object reduce_scatter(Object tensor, int op, Object axis, Object out);
  nb::object all_gather(Object tensor, Object axis, Object out);
  nb::object gather(Object tensor, Object destination, Object axis, Object out);
  nb::object scatter(Object tensor, Object source, Object axis, Object out);
  nb::object all_to_all(Object tensor, Object out);
  nb::object all_to_all_unequal(Object tensor, Object rows_sent, Object rows_received, Object out);

  nb::object empty(const std::vector<int64_t>& shape, Object like);
  void barrier();
  void check_same_call(const std::string& text);
  nb::object reduce_rows(Object rows, int op, int divisor);

  void check() { peers().throw_if_failed(); }
  void record_fault(const std::string& cause);
  void flush();
  void close();

 private:
  static constexpr int kCounted = static_cast<int>(Collective::kEmpty);

  struct Open {
    Collectives collectives;
    Channels channels;
    std::shared_ptr<ResultPool> results;
  };

  Open& idle();
  Peers& peers() { return *idle().collectives.exchange().peers(); }
  bool read_rank(Object object, int& rank) const;
  bool joined_shape(Tensor& tensor, Object axis_object, int& axis) const;
  bool shard_shape(Tensor& tensor, Object axis_object, int& axis) const;
  bool read_rows(Object object, std::vector<int64_t>& rows) const;

  void record_out_of_memory();
  nb::object make_result(Object like, Tensor& result);
  template <class Work>
  bool run(Collective collective, size_t bytes, Work work);
  template <class Work>
  nb::object run_into(Object out, Tensor result, Object like, const Tensor* input,
                      Collective collective, size_t bytes, Work work);

  const PaddleTensors tensors_;
  const Kernels kernels_;
  const int rank_, size_;
  const unsigned fork_generation_ = fork_generation();
  GilHooks gil_;
  std::optional<Open> open_;
  bool busy_ = false;  // guarded by the GIL
  Count counts_[kCounted] = {};
};

}  // namespace paddle_comm
