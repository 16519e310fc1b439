// The transport for ranks that share memory.
#pragma once

#include "channels.h"
#include "collectives.h"
#include "transport.h"

namespace paddle_comm {

class HostTransport final : public Transport {
 public:
  HostTransport(std::shared_ptr<Segment> segment, Membership member, Kernels kernels,
                WaitHooks& hooks)
      : core_(Exchange(std::move(segment), std::move(member), hooks), kernels),
        peers_(core_.exchange().peers()),
        channels_(peers_),
        hooks_(hooks) {}

  const Membership& member() const override { return peers_->member(); }
  bool is_interruptible() const override { return true; }

  void all_reduce(const Tensor& tensor, Op op) override { core_.all_reduce(tensor, op); }
  void reduce(const Tensor& tensor, Op op, int root) override { core_.reduce(tensor, op, root); }
  void broadcast(const Tensor& tensor, int root) override { core_.broadcast(tensor, root); }
  void reduce_scatter(const Tensor& joined, const Tensor& own, Op op) override {
    core_.reduce_scatter(joined, own, op, 0);
  }
  void all_gather(const Tensor& own, const Tensor& joined) override {
    core_.all_gather(own, joined, 0);
  }
  void gather(const Tensor& own, std::byte* joined, int root) override {
    core_.gather(own, joined, root, 0);
  }
  void scatter(std::byte* joined, const Tensor& own, int root) override {
    core_.scatter(joined, own, root, 0);
  }
  void all_to_all(DType dtype, const std::vector<Span>& inputs,
                  const std::vector<Span>& outputs) override {
    core_.all_to_all(any_length(dtype), inputs, outputs);
  }
  void barrier() override { core_.check_same_call(Call(Collective::kBarrier)); }

  void send(const Tensor& tensor, int peer) override { channels_.send(tensor, peer, hooks_); }
  void receive(const Tensor& tensor, int peer) override { channels_.receive(tensor, peer, hooks_); }
  void flush() override { channels_.flush(hooks_); }

  void throw_if_failed() const override { peers_->throw_if_failed(); }
  void record_fault(const std::string& cause) override { peers_->record_fault(cause); }

 private:
  Collectives core_;
  std::shared_ptr<Peers> peers_;
  Channels channels_;
  WaitHooks& hooks_;
};

}  // namespace paddle_comm
