// The transport for ranks on several hosts. The link only moves bytes, and the kernels reduce them.
#pragma once

#include "kernels.h"
#include "network.h"
#include "outbox.h"
#include "transport.h"

namespace paddle_comm {

class NetworkTransport final : public Transport {
 public:
  NetworkTransport(std::unique_ptr<Link> link, Membership member, Kernels kernels,
                   WaitHooks& hooks);

  const Membership& member() const override { return network_->member(); }
  bool is_interruptible() const override { return false; }

  void all_reduce(const Tensor& tensor, Op op) override;
  void reduce(const Tensor& tensor, Op op, int root) override;
  void broadcast(const Tensor& tensor, int root) override;
  void reduce_scatter(const Tensor& joined, const Tensor& own, Op op) override;
  void all_gather(const Tensor& own, const Tensor& joined) override;
  void gather(const Tensor& own, std::byte* joined, int root) override;
  void scatter(std::byte* joined, const Tensor& own, int root) override;
  void all_to_all(DType dtype, const std::vector<Span>& inputs,
                  const std::vector<Span>& outputs) override;
  void barrier() override;

  void send(const Tensor& tensor, int peer) override;
  void receive(const Tensor& tensor, int peer) override;
  void flush() override;

  void throw_if_failed() const override { network_->throw_if_failed(); }
  void record_fault(const std::string& cause) override { network_->record_fault(cause); }

 private:
  using Blocks = std::vector<Span>;  // one for each rank
  struct Envelope;

  int rank() const { return member().rank; }
  int size() const { return member().size(); }
  Blocks none() const { return Blocks(size(), Span{}); }
  Blocks only(int peer, Span span) const;
  Blocks split(Span span, size_t block_bytes) const;
  Blocks shards(const Tensor& tensor) const;

  void trade(const Call& call, DType dtype, const Blocks& inputs, const Blocks& outputs);
  void reduce_into(Span result, const Call& call, DType dtype, Op op, const Blocks& inputs);

  std::shared_ptr<Network> network_;
  Kernels kernels_;
  WaitHooks& hooks_;
  std::vector<Outbox> outboxes_;
};

}  // namespace paddle_comm
