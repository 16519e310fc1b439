#include "collectives.h"

#include <algorithm>
#include <stdexcept>

namespace paddle_comm {
namespace {

constexpr size_t kLineBytes = 64;
// Up to this many bytes from all ranks together, adding them up on every rank costs less than a
// second round.
constexpr size_t kOneRoundBytes = 128 << 10;

}  // namespace

Collectives::Collectives(Exchange exchange, Kernels kernels)
    : exchange_(std::move(exchange)), kernels_(kernels), sources_(exchange_.size()) {}

void Collectives::all_reduce(const Tensor& tensor) {
  const Call call(Collective::kAllReduce, &tensor);
  const Sum sum = kernels_.sum(tensor.dtype);
  if (!sum) refuse(call, "cast it to an integer, or to a float of 16 bits or more");

  const Flat flat(tensor);
  const size_t bytes = tensor.bytes();
  if (bytes * exchange_.size() <= kOneRoundBytes) {
    reduce_all_everywhere(call, sum, flat.data(), bytes);
  } else {
    for (size_t at = 0; at < bytes; at += Exchange::kBufferBytes) {
      const size_t chunk = std::min(bytes - at, Exchange::kBufferBytes);
      reduce_a_share_each(at == 0 ? &call : nullptr, sum, flat.data() + at, chunk);
    }
  }
  flat.write_back();
}

void Collectives::reduce_all_everywhere(const Call& call, Sum sum, std::byte* data, size_t bytes) {
  std::copy_n(data, bytes, exchange_.outbox());
  exchange_.round(&call);
  point_sources_at(0, data);
  sum(sources_.data(), exchange_.size(), data, nullptr, bytes);
}

void Collectives::reduce_a_share_each(const Call* call, Sum sum, std::byte* data, size_t bytes) {
  const int rank = exchange_.rank(), size = exchange_.size();
  const size_t share = (bytes + size * kLineBytes - 1) / (size * kLineBytes) * kLineBytes;
  const auto edge = [&](int peer) { return std::min(peer * share, bytes); };
  const size_t begin = edge(rank), end = edge(rank + 1);

  std::copy(data, data + begin, exchange_.outbox());
  std::copy(data + end, data + bytes, exchange_.outbox() + end);
  exchange_.round(call);

  point_sources_at(begin, data + begin);
  sum(sources_.data(), size, data + begin, exchange_.outbox() + begin, end - begin);
  exchange_.round();

  for (int peer = 0; peer < size; ++peer) {
    const std::byte* inbox = exchange_.inbox(peer);
    if (peer != rank) std::copy(inbox + edge(peer), inbox + edge(peer + 1), data + edge(peer));
  }
}

void Collectives::point_sources_at(size_t offset, const std::byte* mine) {
  for (int peer = 0; peer < exchange_.size(); ++peer) {
    sources_[peer] = peer == exchange_.rank() ? mine : exchange_.inbox(peer) + offset;
  }
}

void Collectives::all_to_all(const Tensor& input, const Tensor& output) {
  const Call call(Collective::kAllToAll, &input);
  const int rank = exchange_.rank(), size = exchange_.size();
  if (input.ndim == 0 || input.shape[0] % size != 0) {
    refuse(call, "its first dimension must be a multiple of the " + std::to_string(size) + " ranks");
  }

  const Flat flat(input);
  const size_t block = input.bytes() / size, slot = Exchange::kBufferBytes / size;
  size_t at = 0;
  do {
    const size_t bytes = std::min(block - at, slot);
    for (int peer = 0; peer < size; ++peer) {
      std::copy_n(flat.data() + peer * block + at, bytes, exchange_.outbox() + peer * slot);
    }
    exchange_.round(at == 0 ? &call : nullptr);
    for (int peer = 0; peer < size; ++peer) {
      std::copy_n(exchange_.inbox(peer) + rank * slot, bytes, output.data + peer * block + at);
    }
    at += bytes;
  } while (at < block);
}

void Collectives::announce_all_reduce(const Tensor& tensor) {
  const Call call(Collective::kAllReduceElsewhere, &tensor);
  exchange_.round(&call);
}

void Collectives::barrier() {
  const Call call(Collective::kBarrier);
  exchange_.round(&call);
}

// The peers hear of the call first. Otherwise one with good input would pair it with our next.
void Collectives::refuse(const Call& call, const std::string& reason) {
  exchange_.round(&call);
  throw std::invalid_argument("cannot " + call.describe() + ": " + reason);
}

}  // namespace paddle_comm
