// The collectives of one host. A tensor is staged through the exchange's slots, unless every rank's
// lives in one `SharedBuffer`. The ranks then work on each other's tensors directly.
//
// Reductions go in rank order, so an element's result depends on neither the tensor's size nor its
// memory. The caller has validated the arguments.
#pragma once

#include <vector>

#include "blocks.h"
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
  // Only the destination's tensor changes.
  void reduce(const Tensor& tensor, Op op, int destination);
  void broadcast(const Tensor& tensor, int source);

  // In the rest, outputs and `joined` are contiguous, and overlap no input. A rank's own tensor may
  // be its block of the joined one, though. `joined` is used only on `root`.
  void reduce_scatter(const Tensor& input, const Tensor& output, Op op, int axis);
  void all_gather(const Tensor& input, const Tensor& output, int axis);
  void gather(const Tensor& input, std::byte* joined, int root, int axis);
  void scatter(std::byte* joined, const Tensor& output, int root, int axis);
  void all_to_all(const Tensor& input, const Tensor& output);
  // An all-to-all of blocks of any sizes, which are indexed by peer. `row` has what all blocks
  // share: the dtype, and each size but the first, which is negative.
  void all_to_all(const Tensor& row, const std::vector<Span>& inputs,
                  const std::vector<Span>& outputs);
  // A round with no data: a barrier, or a check of a call that runs on another backend.
  void check_same_call(const Call& call) { exchange_.open(call); }

 private:
  int rank() const { return exchange_.rank(); }
  int size() const { return exchange_.size(); }
  size_t slot_bytes() const { return exchange_.slot_bytes(); }

  void copy(const std::byte* from, size_t bytes, std::byte* to) { kernels_.copy(from, bytes, to); }
  void copy_from_block(const Blocks& blocks, int block, Chunk chunk, std::byte* to);
  Copy* writer_for(size_t result_bytes) const;
  template <class Visit>
  void for_each_peer(Visit visit) const;
  template <class Source>
  void reduce_to(std::byte* out, size_t bytes, Reduce reduce, Source source_of,
                 int more_targets = 0);

  template <class Work>
  bool run_directly(const Call& call, Span operand, Work work);
  template <class Progress>
  void all_reduce_bytes(const Call& call, Reduce reduce, Span values, Progress progress);
  void gather_bytes(const Call& call, const Tensor& input, const Blocks& joined, bool sends,
                    bool receives);
  size_t agree_on_sizes(const Call& call, DType dtype, const std::vector<Span>& inputs,
                        const std::vector<Span>& outputs);

  Exchange exchange_;
  Kernels kernels_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_, operands_;
};

}  // namespace paddle_comm
