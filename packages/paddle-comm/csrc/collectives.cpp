#include "collectives.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace paddle_comm {
namespace {

// While a rank sends at most this many bytes in total, sending every peer the full tensor costs
// less than a second round.
constexpr size_t kOneRoundBytes = 32 << 10;

// Calls visit(call, offset, bytes) on each chunk, or once if `bytes` is 0. Only the first chunk
// gets `call`.
template <class Visit>
void for_each_chunk(const Call* call, size_t bytes, size_t chunk, Visit visit) {
  size_t at = 0;
  do visit(at == 0 ? call : nullptr, at, std::min(bytes - at, chunk));
  while ((at += chunk) < bytes);
}

// A large new tensor often has no pages yet. Populating all of them at once halves the cost of page
// faults.
void prefault([[maybe_unused]] const Tensor& output) {
#ifdef MADV_POPULATE_WRITE
  constexpr size_t kMinBytes = 256 << 10;
  if (output.bytes() < kMinBytes) return;
  const uintptr_t page = getpagesize(), start = reinterpret_cast<uintptr_t>(output.data);
  const auto page_at = [&](uintptr_t at) { return reinterpret_cast<void*>(at / page * page); };
  unsigned char resident = 1;
  mincore(page_at(start + output.bytes() / 2), 1, &resident);
  if (!(resident & 1)) madvise(page_at(start), output.bytes(), MADV_POPULATE_WRITE);
#endif
}

}  // namespace

// A chunk, split at cache lines into a shard for each rank. The last shards may be short or empty.
class Collectives::Shards {
 public:
  Shards(std::byte* data, size_t bytes, int count)
      : data_(data), bytes_(bytes), each_(((bytes - 1) / (count * kLineBytes) + 1) * kLineBytes) {}

  std::byte* data(int rank) const { return data_ + offset_of(rank); }
  size_t bytes(int rank) const { return offset_of(rank + 1) - offset_of(rank); }

 private:
  size_t offset_of(int rank) const { return std::min(rank * each_, bytes_); }

  std::byte* data_;
  size_t bytes_, each_;
};

Collectives::Collectives(Exchange exchange, Kernels kernels)
    : exchange_(std::move(exchange)), kernels_(kernels), sources_(size()), targets_(size()) {}

void Collectives::all_reduce(const Tensor& tensor, Op op) {
  const Call call(Collective::kAllReduce, &tensor, op);
  if (size() == 1) return check_same_call(call);
  const Contiguous flat(tensor);
  all_reduce_bytes(&call, kernels_.reduce(tensor.dtype, op), flat.data(), tensor.bytes());
  flat.write_back();
}

void Collectives::all_reduce_rms_norm(const Tensor& tensor, const Tensor& residual,
                                      const Tensor& weight, double epsilon) {
  const Call call(Collective::kAllReduceRmsNorm, &tensor);
  if (tensor.bytes() == 0) return check_same_call(call);
  const Reduce sum = kernels_.reduce(tensor.dtype, Op::kSum);
  const AddRmsNorm norm = kernels_.add_rms_norm(tensor.dtype);
  const Contiguous values(tensor), residuals(residual), weights(weight);

  // Reduce a few rows at a time, so that the norm finds their sums still in the cache.
  const size_t row = weight.bytes(), rows = std::max<size_t>(exchange_.slot_bytes() / row, 1);
  for_each_chunk(&call, tensor.bytes(), rows * row, [&](auto* first, size_t at, size_t bytes) {
    all_reduce_bytes(first, sum, values.data() + at, bytes);
    norm(values.data() + at, residuals.data() + at, weights.data(), bytes / row, row, epsilon);
  });
  values.write_back();
  residuals.write_back();
}

void Collectives::reduce_scatter(const Tensor& input, const Tensor& output, Op op, int axis) {
  const Call call(Collective::kReduceScatter, &input, op, axis);
  const Reduce reduce = kernels_.reduce(input.dtype, op);
  const Tensor blocks = input.blocks(axis, size());
  const Contiguous flat(blocks);
  const size_t block = output.bytes();
  prefault(output);
  for_each_chunk(&call, block, exchange_.slot_bytes(), [&](auto* first, size_t at, size_t bytes) {
    const auto part = [&](int peer) { return flat.data() + peer * block + at; };
    for_each_peer([&](int peer, std::byte* slot) { copy(part(peer), bytes, slot); });
    exchange_.round(first);
    reduce_slots(reduce, part(rank()), output.data + at, bytes, false);
  });
}

void Collectives::all_gather(const Tensor& input, const Tensor& output, int axis) {
  const Call call(Collective::kAllGather, &input, Op::kSum, axis);
  const Tensor blocks = output.blocks(axis, size());
  const Contiguous mine(input), all(blocks, Contiguous::kOverwrite);
  const size_t block = input.bytes();
  prefault(output);
  for_each_chunk(&call, block, exchange_.slot_bytes(), [&](auto* first, size_t at, size_t bytes) {
    const auto part = [&](int peer) { return all.data() + peer * block + at; };
    send_to_all(mine.data() + at, bytes);
    exchange_.round(first);
    copy(mine.data() + at, bytes, part(rank()));
    for_each_peer([&](int peer, std::byte* slot) { copy(slot, bytes, part(peer)); });
  });
  all.write_back();
}

void Collectives::all_to_all(const Tensor& input, const Tensor& output) {
  const Call call(Collective::kAllToAll, &input);
  const Contiguous flat(input);
  const size_t block = input.bytes() / size();
  prefault(output);
  for_each_chunk(&call, block, exchange_.slot_bytes(), [&](auto* first, size_t at, size_t bytes) {
    const auto from = [&](int peer) { return flat.data() + peer * block + at; };
    const auto to = [&](int peer) { return output.data + peer * block + at; };
    for_each_peer([&](int peer, std::byte* slot) { copy(from(peer), bytes, slot); });
    exchange_.round(first);
    copy(from(rank()), bytes, to(rank()));
    for_each_peer([&](int peer, std::byte* slot) { copy(slot, bytes, to(peer)); });
  });
}

void Collectives::broadcast(const Tensor& tensor, int source) {
  const Call call(Collective::kBroadcast, &tensor, Op::kSum, source);
  const bool sending = rank() == source;
  const Contiguous flat(tensor, sending ? Contiguous::kRead : Contiguous::kOverwrite);
  const size_t total = tensor.bytes();
  if (size() <= 2 || fits_one_round(total)) {
    for_each_chunk(&call, total, exchange_.slot_bytes(), [&](auto* first, size_t at, size_t bytes) {
      if (sending) send_to_all(flat.data() + at, bytes);
      exchange_.round(first);
      if (!sending) copy(exchange_.slot(source), bytes, flat.data() + at);
    });
  } else {  // Each rank forwards one shard, so that the source does not do all the copying.
    for_each_chunk(&call, total, chunk_bytes(), [&](auto* first, size_t at, size_t bytes) {
      const Shards shards(flat.data() + at, bytes, size());
      if (sending) send_shards(shards);
      exchange_.round(first);
      if (!sending) copy(exchange_.slot(source), shards.bytes(rank()), shards.data(rank()));
      send_to_all(shards.data(rank()), shards.bytes(rank()));
      exchange_.round();
      if (!sending) receive_shards(shards);
    });
  }
  if (!sending) flat.write_back();
}

void Collectives::reduce(const Tensor& tensor, Op op, int destination) {
  const Call call(Collective::kReduce, &tensor, op, destination);
  const Reduce reduce = kernels_.reduce(tensor.dtype, op);
  const bool receiving = rank() == destination;
  const Contiguous flat(tensor);
  const size_t total = tensor.bytes();
  for_each_chunk(&call, total, exchange_.slot_bytes(), [&](auto* first, size_t at, size_t bytes) {
    if (!receiving) copy(flat.data() + at, bytes, exchange_.slot(destination));
    exchange_.round(first);
    if (receiving) reduce_slots(reduce, flat.data() + at, flat.data() + at, bytes, false);
  });
  if (receiving) flat.write_back();
}

void Collectives::gather(const Tensor& input, std::byte* joined, int root) {
  const Call call(Collective::kGather, &input, Op::kSum, root);
  const Contiguous mine(input);
  const size_t block = input.bytes();
  for_each_chunk(&call, block, exchange_.slot_bytes(), [&](auto* first, size_t at, size_t bytes) {
    if (rank() != root) copy(mine.data() + at, bytes, exchange_.slot(root));
    exchange_.round(first);
    if (rank() != root) return;
    copy(mine.data() + at, bytes, joined + root * block + at);
    for_each_peer([&](int peer, auto* slot) { copy(slot, bytes, joined + peer * block + at); });
  });
}

void Collectives::scatter(const std::byte* joined, const Tensor& output, int root) {
  const Call call(Collective::kScatter, &output, Op::kSum, root);
  const size_t block = output.bytes();
  for_each_chunk(&call, block, exchange_.slot_bytes(), [&](auto* first, size_t at, size_t bytes) {
    if (rank() == root) {
      for_each_peer([&](int peer, auto* slot) { copy(joined + peer * block + at, bytes, slot); });
    }
    exchange_.round(first);
    const std::byte* mine = rank() == root ? joined + root * block + at : exchange_.slot(root);
    copy(mine, bytes, output.data + at);
  });
}

void Collectives::all_to_all(const Tensor& row, const std::vector<Span>& inputs,
                             const std::vector<Span>& outputs) {
  const size_t largest =
      agree_on_sizes(Call(Collective::kAllToAll, &row), row.dtype, inputs, outputs);
  const auto part = [&](Span block, size_t at) {
    at = std::min(at, block.bytes);
    return Span{block.data + at, std::min(block.bytes - at, exchange_.slot_bytes())};
  };
  // A rank whose sizes are wrong never joins the first of these rounds, so no tensor changes.
  for_each_chunk(nullptr, largest, exchange_.slot_bytes(), [&](auto*, size_t at, size_t) {
    for_each_peer([&](int peer, std::byte* slot) {
      const Span sent = part(inputs[peer], at);
      copy(sent.data, sent.bytes, slot);
    });
    exchange_.round();
    for_each_peer([&](int peer, std::byte* slot) {
      const Span received = part(outputs[peer], at);
      copy(slot, received.bytes, received.data);
    });
  });
  copy(inputs[rank()].data, inputs[rank()].bytes, outputs[rank()].data);
}

// Checks that each rank sends this one what it expects. Returns the largest block of any rank.
size_t Collectives::agree_on_sizes(const Call& call, DType dtype, const std::vector<Span>& inputs,
                                   const std::vector<Span>& outputs) {
  struct Sizes {
    size_t sent, largest;
  };
  size_t largest = 0;
  for_each_peer([&](int peer, std::byte*) { largest = std::max(largest, inputs[peer].bytes); });
  for_each_peer([&](int peer, std::byte* slot) {
    const Sizes mine{inputs[peer].bytes, largest};
    std::memcpy(slot, &mine, sizeof mine);
  });
  exchange_.round(&call);

  Peers& peers = *exchange_.peers();
  for (int peer = 0; peer < size(); ++peer) {
    Sizes theirs{inputs[peer].bytes, 0};
    if (peer != rank()) std::memcpy(&theirs, exchange_.slot(peer), sizeof theirs);
    if (theirs.sent != outputs[peer].bytes) {
      peers.fail(message_mismatch(peers.member().name(peer), dtype.count(theirs.sent),
                                  peers.member().own_name(), dtype.count(outputs[peer].bytes)));
    }
    largest = std::max(largest, theirs.largest);
  }
  return largest;
}

void Collectives::all_reduce_bytes(const Call* call, Reduce reduce, std::byte* data, size_t total) {
  if (fits_one_round(total)) {
    send_to_all(data, total);
    exchange_.round(call);
    return reduce_slots(reduce, data, data, total, false);
  }
  const auto shards_at = [&](size_t at) {
    return Shards(data + at, std::min(total - at, chunk_bytes()), size());
  };
  send_shards(shards_at(0));
  for_each_chunk(call, total, chunk_bytes(), [&](auto* first, size_t at, size_t bytes) {
    const Shards shards = shards_at(at);
    exchange_.round(first);
    reduce_slots(reduce, shards.data(rank()), shards.data(rank()), shards.bytes(rank()), true);
    exchange_.round();
    if (at + bytes == total) return receive_shards(shards);
    const Shards next = shards_at(at + bytes);
    for_each_peer([&](int peer, std::byte* slot) {
      kernels_.refill(slot, shards.data(peer), shards.bytes(peer), next.data(peer),
                      next.bytes(peer));
    });
  });
}

// Reduces the slots and `mine` into `out`. With `write_slots`, every slot also gets the result.
void Collectives::reduce_slots(Reduce reduce, const std::byte* mine, std::byte* out, size_t bytes,
                               bool write_slots) {
  int targets = 0;
  sources_[rank()] = mine;
  targets_[targets++] = out;
  for_each_peer([&](int peer, std::byte* slot) {
    sources_[peer] = slot;
    if (write_slots) targets_[targets++] = slot;
  });
  reduce({sources_.data(), size(), targets_.data(), targets, bytes, size()});
}

bool Collectives::fits_one_round(size_t bytes) const {
  return bytes * (size() - 1) <= kOneRoundBytes && bytes <= exchange_.slot_bytes();
}

template <class Visit>
void Collectives::for_each_peer(Visit visit) const {
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) visit(peer, exchange_.slot(peer));
  }
}

void Collectives::send_to_all(const std::byte* data, size_t bytes) {
  for_each_peer([&](int, std::byte* slot) { copy(data, bytes, slot); });
}

void Collectives::send_shards(const Shards& shards) {
  for_each_peer([&](int peer, auto* slot) { copy(shards.data(peer), shards.bytes(peer), slot); });
}

void Collectives::receive_shards(const Shards& shards) {
  for_each_peer([&](int peer, auto* slot) { copy(slot, shards.bytes(peer), shards.data(peer)); });
}

}  // namespace paddle_comm
