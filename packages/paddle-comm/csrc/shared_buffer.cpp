#include "shared_buffer.h"

#include <unistd.h>

#include <cstring>
#include <mutex>
#include <random>

#include "errors.h"

namespace paddle_comm {
namespace {

// This process's buffers, by their first byte.
struct Registry {
  std::atomic<bool> is_empty{true};
  std::mutex mutex;
  std::map<const std::byte*, std::weak_ptr<const SharedBuffer>> buffers;
};

Registry& registry() {
  static auto* instance = new Registry;  // tensors may outlive static objects
  return *instance;
}

struct Address {
  uint64_t token;
  int pid, fd;
};

uint64_t random_token() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

std::unique_ptr<Segment> open_part(Peers& peers, size_t bytes, const Address& address) {
  try {
    if (address.fd < 0) return std::make_unique<Segment>(address.token, bytes);
    return std::make_unique<Segment>(address.token, bytes, address.pid, address.fd);
  } catch (const CommError& error) {
    peers.fail(peers.member().own_name() + " " + error.what());
  }
}

}  // namespace

std::shared_ptr<SharedBuffer> SharedBuffer::create(Exchange& exchange, const Tensor& tensor) {
  Peers& peers = *exchange.peers();
  const Membership& member = peers.member();
  exchange.open(Call(Collective::kEmpty, &tensor));
  // The pages are reserved at once, so the kernel would end the job for asking too much.
  const size_t bytes = tensor.bytes(), memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (bytes > memory / member.size()) throw std::bad_alloc();

  const std::shared_ptr<SharedBuffer> buffer(new SharedBuffer);
  Address own{random_token(), getpid(), -1};
  buffer->own_ = (buffer->parts_[member.ranks[member.rank]] = open_part(peers, bytes, own)).get();
  own.fd = buffer->own_->fd();
  const Track& track = exchange.track(0);
  std::memcpy(track.outgoing(), &own, sizeof own);
  exchange.round();

  for (int peer = 0; peer < member.size(); ++peer) {
    Address address = own;
    if (peer != member.rank) {
      std::memcpy(&address, track.incoming(peer), sizeof address);
      (buffer->parts_[member.ranks[peer]] = open_part(peers, bytes, address))->close_file();
    }
    buffer->id_ ^= address.token;
  }
  exchange.round();
  buffer->own_->close_file();  // so that the limit on open files does not limit tensors

  const std::lock_guard lock(registry().mutex);
  registry().buffers[buffer->data()] = buffer;
  registry().is_empty = false;
  return buffer;
}

std::shared_ptr<const SharedBuffer> SharedBuffer::holding(Span span) {
  if (registry().is_empty) return nullptr;
  std::shared_ptr<const SharedBuffer> buffer;  // it outlives the lock, which its destructor takes
  const std::lock_guard lock(registry().mutex);
  const auto after = registry().buffers.upper_bound(span.data);
  if (after != registry().buffers.begin()) buffer = std::prev(after)->second.lock();
  const bool holds = buffer && span.data + span.bytes <= buffer->data() + buffer->own_->bytes();
  return holds ? buffer : nullptr;
}

SharedBuffer::~SharedBuffer() {
  if (!own_ || fork_generation() != fork_generation_) return;  // the memory is the parent's
  own_->discard();
  const std::lock_guard lock(registry().mutex);
  registry().buffers.erase(data());
  registry().is_empty = registry().buffers.empty();
}

std::byte* SharedBuffer::data_of(int global_rank) const {
  const auto part = parts_.find(global_rank);
  return part == parts_.end() ? nullptr : part->second->data();
}

}  // namespace paddle_comm
