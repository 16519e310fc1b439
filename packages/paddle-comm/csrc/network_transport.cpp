#include "network_transport.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "errors.h"

namespace paddle_comm {
namespace {

// A block of up to this size travels with its call, and saves a round trip.
constexpr size_t kInlineBytes = 16 << 10;

Span span_of(const Tensor& tensor) { return {tensor.data, tensor.bytes()}; }

void copy(Span from, std::byte* to) {
  if (from.bytes) std::memmove(to, from.data, from.bytes);
}

}  // namespace

// What a rank first sends to a peer. Only the part in use travels.
struct NetworkTransport::Envelope {
  Call call{Collective::kBarrier};
  size_t bytes = 0;
  std::byte values[kInlineBytes];

  Envelope() {}  // leaves `values` uninitialized
  void fill(const Call& about, Span block) {
    call = about;
    bytes = block.bytes;
    if (is_inline()) copy(block, values);
  }
  bool is_inline() const { return bytes <= kInlineBytes; }
  Span whole() { return {reinterpret_cast<std::byte*>(this), sizeof *this}; }
  Span used() { return {whole().data, sizeof *this - kInlineBytes + (is_inline() ? bytes : 0)}; }
};

NetworkTransport::NetworkTransport(std::unique_ptr<Link> link, Membership member, Kernels kernels,
                                   WaitHooks& hooks)
    : network_(std::make_shared<Network>(std::move(link), std::move(member))),
      kernels_(kernels),
      hooks_(hooks),
      outboxes_(size()) {}

void NetworkTransport::all_reduce(const Tensor& tensor, Op op) {
  const Call call(Collective::kAllReduce, &tensor, op);
  if (tensor.bytes() <= kInlineBytes || size() == 2) {
    return reduce_into(span_of(tensor), call, tensor.dtype, op, Blocks(size(), span_of(tensor)));
  }
  const Blocks parts = shards(tensor);
  reduce_into(parts[rank()], call, tensor.dtype, op, parts);
  trade(call, tensor.dtype, Blocks(size(), parts[rank()]), parts);
}

void NetworkTransport::reduce(const Tensor& tensor, Op op, int root) {
  const Call call(Collective::kReduce, &tensor, op, root);
  const Span result = rank() == root ? span_of(tensor) : Span{};
  reduce_into(result, call, tensor.dtype, op, only(root, span_of(tensor)));
}

void NetworkTransport::broadcast(const Tensor& tensor, int root) {
  const Call call(Collective::kBroadcast, &tensor, Op::kSum, root);
  const Blocks inputs = rank() == root ? Blocks(size(), span_of(tensor)) : none();
  trade(call, tensor.dtype, inputs, only(root, span_of(tensor)));
}

void NetworkTransport::reduce_scatter(const Tensor& joined, const Tensor& own, Op op) {
  const Call call(Collective::kReduceScatter, &joined, op);
  reduce_into(span_of(own), call, own.dtype, op, split(span_of(joined), own.bytes()));
}

void NetworkTransport::all_gather(const Tensor& own, const Tensor& joined) {
  const Call call(Collective::kAllGather, &own);
  trade(call, own.dtype, Blocks(size(), span_of(own)), split(span_of(joined), own.bytes()));
}

void NetworkTransport::gather(const Tensor& own, std::byte* joined, int root) {
  const Call call(Collective::kGather, &own, Op::kSum, root);
  const Span all{joined, rank() == root ? own.bytes() * size() : 0};
  trade(call, own.dtype, only(root, span_of(own)), split(all, own.bytes()));
}

void NetworkTransport::scatter(std::byte* joined, const Tensor& own, int root) {
  const Call call(Collective::kScatter, &own, Op::kSum, root);
  const Span all{joined, rank() == root ? own.bytes() * size() : 0};
  trade(call, own.dtype, split(all, own.bytes()), only(root, span_of(own)));
}

void NetworkTransport::all_to_all(DType dtype, const Blocks& inputs, const Blocks& outputs) {
  const Tensor row = any_length(dtype);
  trade(Call(Collective::kAllToAll, &row), dtype, inputs, outputs);
}

void NetworkTransport::barrier() {
  trade(Call(Collective::kBarrier), {DType::kUInt, 8}, none(), none());
}

void NetworkTransport::send(const Tensor& tensor, int peer) {
  throw_if_failed();
  const Call call(Collective::kSend, &tensor);
  Outbox::Bytes values(tensor.data, tensor.data + tensor.bytes());
  outboxes_[peer].post(std::move(values), hooks_, [network = network_, call, peer](auto& message) {
    const Span block{message.data(), message.size()};
    Envelope envelope;
    envelope.fill(call, block);
    std::vector<Network::Piece> pieces{{peer, envelope.used()}};
    if (!envelope.is_inline()) pieces.push_back({peer, block});
    network->transfer(Network::kMessage, pieces, {},
                      "receive from " + network->member().own_name());
  });
}

void NetworkTransport::receive(const Tensor& tensor, int peer) {
  const std::string duty = "send to " + member().own_name();
  const Call expected(Collective::kSend, &tensor);
  Envelope envelope;
  network_->transfer(Network::kMessage, {}, {{peer, envelope.whole()}}, duty);
  if (!envelope.call.matches(expected)) {
    network_->fail(message_mismatch(member().name(peer), envelope.call.tensor(),
                                    member().own_name(), expected.tensor()));
  }
  if (envelope.is_inline()) return copy({envelope.values, envelope.bytes}, tensor.data);
  network_->transfer(Network::kMessage, {}, {{peer, span_of(tensor)}}, duty);
}

void NetworkTransport::flush() {
  for (const Outbox& outbox : outboxes_) outbox.flush(hooks_);
}

// Sends each peer its block of `inputs`, and fills its block of `outputs`. Every two ranks first
// compare their calls, even if they have no values for each other.
void NetworkTransport::trade(const Call& call, DType dtype, const Blocks& inputs,
                             const Blocks& outputs) {
  const std::string duty = "join this collective";
  std::vector<Envelope> sent(size()), received(size());
  std::vector<Network::Piece> sends, receives;
  for (int peer = 0; peer < size(); ++peer) {
    (peer == rank() ? received : sent)[peer].fill(call, inputs[peer]);
    if (peer == rank()) continue;
    sends.push_back({peer, sent[peer].used()});
    receives.push_back({peer, received[peer].whole()});
  }
  network_->transfer(Network::kCollective, sends, receives, duty);

  for (int peer = 1; peer < size(); ++peer) {
    if (const Call &first = received[0].call, &other = received[peer].call; !other.matches(first)) {
      network_->fail(call_mismatch(member().name(0), first, member().name(peer), other));
    }
  }
  for (int peer = 0; peer < size(); ++peer) {
    if (received[peer].bytes == outputs[peer].bytes) continue;
    network_->fail(message_mismatch(member().name(peer), dtype.count(received[peer].bytes),
                                    member().own_name(), dtype.count(outputs[peer].bytes)));
  }

  sends.clear();
  receives.clear();
  copy(inputs[rank()], outputs[rank()].data);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    if (!sent[peer].is_inline()) sends.push_back({peer, inputs[peer]});
    if (received[peer].is_inline()) {
      copy({received[peer].values, received[peer].bytes}, outputs[peer].data);
    } else {
      receives.push_back({peer, outputs[peer]});
    }
  }
  if (!sends.empty() || !receives.empty()) {
    network_->transfer(Network::kCollective, sends, receives, duty);
  }
}

// Sends each peer its block of `inputs`, and reduces the blocks that come for this rank.
void NetworkTransport::reduce_into(Span result, const Call& call, DType dtype, Op op,
                                   const Blocks& inputs) {
  const std::unique_ptr<std::byte[]> memory(new std::byte[result.bytes * size()]);
  Blocks rows = split({memory.get(), result.bytes * size()}, result.bytes);
  rows[rank()] = inputs[rank()];
  trade(call, dtype, inputs, rows);
  std::vector<const std::byte*> sources;
  for (const Span& row : rows) sources.push_back(row.data);
  kernels_.reduce(dtype, op)({sources.data(), size(), &result.data, 1, result.bytes, size()});
}

NetworkTransport::Blocks NetworkTransport::only(int peer, Span span) const {
  Blocks blocks = none();
  blocks[peer] = span;
  return blocks;
}

// The last blocks are short or empty if `span` runs out.
NetworkTransport::Blocks NetworkTransport::split(Span span, size_t block_bytes) const {
  Blocks blocks;
  for (int peer = 0; peer < size(); ++peer) {
    const size_t at = std::min(peer * block_bytes, span.bytes);
    blocks.push_back({span.data + at, std::min(block_bytes, span.bytes - at)});
  }
  return blocks;
}

NetworkTransport::Blocks NetworkTransport::shards(const Tensor& tensor) const {
  return split(span_of(tensor), (tensor.bytes() / size() / kLineBytes + 1) * kLineBytes);
}

}  // namespace paddle_comm
