// The collectives, as sequences of rounds. A tensor of any size streams through the fixed slots.
//
// Reductions go in rank order, so an element's result does not depend on the tensor's size. The
// caller has validated the arguments.
#pragma once

#include <vector>

#include "exchange.h"
#include "kernels.h"

namespace paddle_comm {

class Collectives {
 public:
  Collectives(Exchange exchange, Kernels kernels);

  Exchange& exchange() { return exchange_; }

  void all_reduce(const Tensor& tensor, Op op);
  // Adds the sum of `tensor` to `residual`, and writes the new residual's RMS norm to `tensor`.
  void all_reduce_rms_norm(const Tensor& tensor, const Tensor& residual, const Tensor& weight,
                           double epsilon);
  // These three write to a contiguous `output` that does not overlap `input`.
  void reduce_scatter(const Tensor& input, const Tensor& output, Op op, int axis);
  void all_gather(const Tensor& input, const Tensor& output, int axis);
  void all_to_all(const Tensor& input, const Tensor& output);
  void broadcast(const Tensor& tensor, int source);
  // Only the destination's tensor changes.
  void reduce(const Tensor& tensor, Op op, int destination);
  // The joined tensor is the ranks' own, one after another. It is used only on `root`, and it and
  // `output` are contiguous.
  void gather(const Tensor& input, std::byte* joined, int root);
  void scatter(const std::byte* joined, const Tensor& output, int root);
  // An all-to-all of blocks of any sizes, which are indexed by peer and do not overlap. `row` has
  // what all blocks share: the dtype, and each size but the first, which is negative.
  void all_to_all(const Tensor& row, const std::vector<Span>& inputs,
                  const std::vector<Span>& outputs);
  // A round with no data: a barrier, or a check of a call that runs on another backend.
  void check_same_call(const Call& call) { exchange_.round(&call); }

 private:
  class Shards;

  int rank() const { return exchange_.rank(); }
  int size() const { return exchange_.size(); }
  bool fits_one_round(size_t bytes) const;
  size_t chunk_bytes() const { return exchange_.slot_bytes() * size(); }

  void copy(const std::byte* from, size_t bytes, std::byte* to) { kernels_.copy(from, bytes, to); }
  template <class Visit>
  void for_each_peer(Visit visit) const;
  void send_to_all(const std::byte* data, size_t bytes);
  void send_shards(const Shards& shards);
  void receive_shards(const Shards& shards);
  void reduce_slots(Reduce reduce, const std::byte* mine, std::byte* out, size_t bytes,
                    bool write_slots);
  size_t agree_on_sizes(const Call& call, DType dtype, const std::vector<Span>& inputs,
                        const std::vector<Span>& outputs);
  void all_reduce_bytes(const Call* call, Reduce reduce, std::byte* data, size_t bytes);

  Exchange exchange_;
  Kernels kernels_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace paddle_comm
