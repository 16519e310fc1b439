#include "gloo_link.h"

#include <vector>

#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/phi/core/distributed/store/store_utils.h"

// Paddle's wheel exports gloo's functions, but lacks its headers. These are the ones in use.
namespace gloo {
namespace transport {

class UnboundBuffer {
 public:
  virtual ~UnboundBuffer() = 0;
};

namespace tcp {
class UnboundBuffer : public transport::UnboundBuffer {
 public:
  void send(int peer, uint64_t slot, size_t offset, size_t bytes);
  void recv(int peer, uint64_t slot, size_t offset, size_t bytes);
  void recv(std::vector<int> peers, uint64_t slot, size_t offset, size_t bytes);
  bool waitSend(int* peer, std::chrono::milliseconds timeout);
  bool waitRecv(int* peer, std::chrono::milliseconds timeout);
  void abortWaitSend();
  void abortWaitRecv();
};
}  // namespace tcp

}  // namespace transport

class Context {
 public:
  std::unique_ptr<transport::UnboundBuffer> createUnboundBuffer(void* data, size_t bytes);
};

}  // namespace gloo

namespace paddle_comm {
namespace {

using phi::distributed::CommContextManager;

// The layout of phi::distributed::GlooCommContext, whose header needs gloo's.
struct GlooCommContext : phi::distributed::CommContext {
  std::shared_ptr<gloo::Context> context;
};

class GlooTransfer final : public Link::Transfer {
 public:
  GlooTransfer(gloo::Context& context, Span span, bool is_send)
      : buffer_(context.createUnboundBuffer(span.data, span.bytes)), is_send_(is_send) {}

  gloo::transport::tcp::UnboundBuffer& buffer() {
    return static_cast<gloo::transport::tcp::UnboundBuffer&>(*buffer_);
  }
  bool wait(std::chrono::milliseconds limit) override {
    return is_send_ ? buffer().waitSend(nullptr, limit) : buffer().waitRecv(nullptr, limit);
  }
  void abort() override { is_send_ ? buffer().abortWaitSend() : buffer().abortWaitRecv(); }

 private:
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
  bool is_send_;
};

class GlooLink final : public Link {
 public:
  GlooLink(std::shared_ptr<gloo::Context> context, int rank, int size)
      : context_(std::move(context)) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) peers_.push_back(peer);
    }
  }

  std::unique_ptr<Transfer> send(Span data, int peer, int tag) override {
    auto transfer = std::make_unique<GlooTransfer>(*context_, data, true);
    transfer->buffer().send(peer, tag, 0, data.bytes);
    return transfer;
  }

  std::unique_ptr<Transfer> receive(Span buffer, int peer, int tag) override {
    auto transfer = std::make_unique<GlooTransfer>(*context_, buffer, false);
    if (peer == kAnyPeer) {
      transfer->buffer().recv(peers_, tag, 0, buffer.bytes);
    } else {
      transfer->buffer().recv(peer, tag, 0, buffer.bytes);
    }
    return transfer;
  }

 private:
  std::shared_ptr<gloo::Context> context_;
  std::vector<int> peers_;
};

}  // namespace

std::unique_ptr<Link> connect_gloo(const std::string& key, int rank, int size) {
  CommContextManager::CreateGlooCommContext(phi::distributed::CreateOrGetGlobalTCPStore(), key,
                                            rank, size);
  // Paddle's manager would keep the connections open until the exit.
  auto* created = static_cast<GlooCommContext*>(CommContextManager::GetInstance().Get(key));
  return std::make_unique<GlooLink>(std::move(created->context), rank, size);
}

}  // namespace paddle_comm
