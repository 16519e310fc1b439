// Seeded mixes of collectives, sizes, delays and faults, for `nox -s sanitizers`.
//
// Threads are the ranks, since ThreadSanitizer cannot see across processes. Every tensor has its
// own allocation of the exact size, so AddressSanitizer sees any access past its end.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>
#include <thread>

#include "channels.h"
#include "collectives.h"
#include "errors.h"
#include "shared_buffer.h"
#include "stress.h"

using namespace paddle_comm;

namespace {

// Small whole numbers, whose sums every dtype holds exactly.
int value(int rank, size_t index, int step) { return (index * 7 + rank * 3 + step) % 11; }

constexpr DType kDTypes[] = {
    {DType::kFloat, 32}, {DType::kFloat, 64}, {DType::kBFloat, 16}, {DType::kInt, 8}};

class Matrix {
 public:
  Matrix(DType dtype, int64_t rows, int64_t columns, bool transposed = false)
      : data_(new std::byte[rows * columns * dtype.bytes()]),
        tensor{data_.get(), dtype, 2, {rows, columns}, {columns, 1}} {
    if (transposed) tensor.strides[0] = 1, tensor.strides[1] = rows;
  }

  // Moves it to memory that the other ranks can reach. Every rank must call this.
  void share(Exchange& exchange) {
    if (tensor.bytes() == 0) return;
    shared_ = SharedBuffer::create(exchange, tensor);
    tensor.data = shared_->data();
  }

  void fill(const std::function<float(size_t)>& wanted) {
    for (size_t i = 0; i < count(); ++i) {
      const float x = wanted(i);
      switch (tensor.dtype.bits) {
        case 8: at<int8_t>(i) = x; break;
        case 16: at<uint16_t>(i) = __builtin_bit_cast(uint32_t, x) >> 16; break;
        case 32: at<float>(i) = x; break;
        default: at<double>(i) = x;
      }
    }
  }

  float get(size_t i) {
    switch (tensor.dtype.bits) {
      case 8: return at<int8_t>(i);
      case 16: return __builtin_bit_cast(float, uint32_t{at<uint16_t>(i)} << 16);
      case 32: return at<float>(i);
      default: return at<double>(i);
    }
  }

  void check(const char* what, const std::function<float(size_t)>& wanted, float tolerance = 0) {
    for (size_t i = 0; i < count(); ++i) {
      if (std::abs(get(i) - wanted(i)) <= tolerance) continue;
      expect(false, std::string(what) + " is wrong at element " + std::to_string(i));
    }
  }

 private:
  size_t count() const { return tensor.shape[0] * tensor.shape[1]; }

  template <class T>
  T& at(size_t i) {
    const size_t row = i / tensor.shape[1], column = i % tensor.shape[1];
    return reinterpret_cast<T*>(tensor.data)[row * tensor.strides[0] + column * tensor.strides[1]];
  }

  std::unique_ptr<std::byte[]> data_;
  std::shared_ptr<SharedBuffer> shared_;

 public:
  Tensor tensor;
};

// Rank `from` sends `from + 2 * to` rows to rank `to`.
void run_unequal_all_to_all(Collectives& core, DType dtype, size_t columns, int step) {
  const int rank = core.exchange().rank(), size = core.exchange().size();
  std::vector<Matrix> sent, received;
  std::vector<Span> inputs, outputs;
  for (int peer = 0; peer < size; ++peer) {
    const Tensor in = sent.emplace_back(dtype, rank + 2 * peer, columns).tensor;
    const Tensor out = received.emplace_back(dtype, peer + 2 * rank, columns).tensor;
    sent[peer].fill([&](size_t i) { return value(rank, i + peer, step); });
    inputs.push_back({in.data, in.bytes()});
    outputs.push_back({out.data, out.bytes()});
  }
  core.all_to_all({nullptr, dtype, 1, {-1}, {1}}, inputs, outputs);
  for (int peer = 0; peer < size; ++peer) {
    received[peer].check("all_to_all", [&](size_t i) { return value(peer, i + rank, step); });
  }
}

void run_a_step(Collectives& core, Channels& channels, std::mt19937& script, bool transposed,
                int step) {
  const int rank = core.exchange().rank(), size = core.exchange().size();
  const int kind = script() % 13, source = script() % size;
  const DType dtype = kDTypes[script() % (kind == 7 ? 3 : 4)];
  const size_t columns = script() % (1 << script() % 18);

  // A transposed tensor is staged, so some calls mix shared operands with others.
  Matrix mine(dtype, size, columns, transposed);
  if (script() % 3 == 0 && size > 1) mine.share(core.exchange());
  mine.fill([&](size_t i) { return value(rank, i, step); });
  const auto reduced = [&](size_t i, bool largest = false) {
    int result = 0;
    for (int peer = 0; peer < size; ++peer) {
      result = largest ? std::max(result, value(peer, i, step)) : result + value(peer, i, step);
    }
    return result;
  };

  if (kind == 0) {
    core.check_same_call(Call(Collective::kBarrier));
  } else if (kind <= 2) {
    core.all_reduce(mine.tensor, kind == 1 ? Op::kSum : Op::kMax);
    mine.check("all_reduce", [&](size_t i) { return reduced(i, kind == 2); });
  } else if (kind == 3) {
    Matrix share(dtype, 1, columns);
    core.reduce_scatter(mine.tensor, share.tensor, Op::kSum, 0);
    share.check("reduce_scatter", [&](size_t i) { return reduced(rank * columns + i); });
  } else if (kind == 4) {
    Matrix all(dtype, size, size * columns);
    core.all_gather(mine.tensor, all.tensor, 1);
    all.check("all_gather", [&](size_t i) {
      return value(i / columns % size, i / (size * columns) * columns + i % columns, step);
    });
  } else if (kind == 5) {
    Matrix got(dtype, size, columns);
    core.all_to_all(mine.tensor, got.tensor);
    got.check("all_to_all",
              [&](size_t i) { return value(i / columns, rank * columns + i % columns, step); });
  } else if (kind == 6) {
    core.broadcast(mine.tensor, source);
    mine.check("broadcast", [&](size_t i) { return value(source, i, step); });
  } else if (kind == 8) {
    core.reduce(mine.tensor, Op::kSum, source);
    mine.check("reduce",
               [&](size_t i) { return rank == source ? reduced(i) : value(rank, i, step); });
  } else if (kind == 9) {
    Matrix all(dtype, size * size, columns), back(dtype, size, columns);
    core.gather(mine.tensor, all.tensor.data, source, 0);
    core.scatter(all.tensor.data, back.tensor, source, 0);
    back.check("gather and scatter", [&](size_t i) { return value(rank, i, step); });
  } else if (kind == 10) {
    run_unequal_all_to_all(core, dtype, columns / size, step);
  } else if (kind >= 11) {  // every rank sends before any receives
    if (size == 1) return;
    WaitHooks hooks;
    const int previous = (rank + size - 1) % size;
    channels.send(mine.tensor, (rank + 1) % size, hooks);
    channels.receive(mine.tensor, previous, hooks);
    mine.check("send and receive", [&](size_t i) { return value(previous, i, step); });
  } else {  // the residual brings every sum to 64, so the norm gives the weight
    Matrix residual(dtype, size, columns, !transposed), weight(dtype, 1, columns);
    residual.fill([&](size_t i) { return 64 - reduced(i); });
    weight.fill([](size_t i) { return i % 5; });
    core.all_reduce_rms_norm(mine.tensor, residual.tensor, weight.tensor, 0);
    residual.check("the residual", [](size_t) { return 64; });
    mine.check("the norm", [&](size_t i) { return i % columns % 5; }, 1e-5);
  }
}

void expect_error(const std::function<void()>& call, const std::string& words) {
  try {
    call();
  } catch (const CommError& error) {
    return expect(std::string(error.what()).find(words) != std::string::npos, error.what());
  }
  expect(false, "no error about '" + words + "'");
}

void run_a_rank(std::shared_ptr<Segment> segment, int rank, int size, unsigned seed) {
  std::vector<int> ranks(size);
  for (int i = 0; i < size; ++i) ranks[i] = i;
  const auto kernels = available_kernels();
  WaitHooks hooks;
  Collectives core(Exchange(std::move(segment), {rank, ranks, 120}, hooks),
                   kernels[(seed + rank) % kernels.size()]);
  Channels channels(core.exchange().peers());

  std::mt19937 script(seed), own(seed * 100 + rank);
  for (int step = 0; step < 120; ++step) {
    if (own() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 2000));
    run_a_step(core, channels, script, own() % 4 == 0, step);
  }
  channels.flush(hooks);
  if (size == 1) return;

  // Every rank then races to report one fault.
  core.check_same_call(Call(Collective::kBarrier));
  expect_error([&] { core.check_same_call(Call(rank == size - 1 ? "one thing" : "another")); },
               "disagree");
  expect_error([&] { core.check_same_call(Call(Collective::kBarrier)); }, "disagree");
}

// Tells another thread that a rank has posted its round, and is waiting for its peers.
class WaitSignal : public WaitHooks {
 public:
  void before_long_wait() override { waiting_.store(true); }
  void wait_until_waiting() const {
    while (!waiting_.load()) std::this_thread::yield();
  }

 private:
  std::atomic<bool> waiting_{false};
};

// Rank 0's short timeout also ends the wait of rank 1, and then that of the late rank itself.
void stall() {
  WaitHooks hooks;
  WaitSignal second_hooks;
  const auto segment = std::make_shared<Segment>(1, Exchange::segment_bytes(3));
  Exchange first(segment, {0, {0, 1, 2}, 0.01}, hooks);
  Exchange second(segment, {1, {0, 1, 2}, 60}, second_hooks);
  Exchange late(segment, {2, {0, 1, 2}, 60}, hooks);
  std::thread other([&] { expect_error([&] { second.round(); }, "rank 2 did not join"); });
  second_hooks.wait_until_waiting();  // so that rank 0 cannot report rank 1 as late too
  expect_error([&] { first.round(); }, "rank 2 did not join");
  other.join();
  expect_error([&] { late.round(); }, "rank 2 did not join");
}

void copy_past_the_cache() {
  for (const Kernels& kernels : available_kernels()) {
    for (const size_t offset : {0, 1, 32, 63}) {
      for (const size_t bytes : {0, 5, 2048, 4096, 10001}) {
        Matrix from({DType::kInt, 8}, 1, bytes), to({DType::kInt, 8}, 1, offset + bytes);
        from.fill([](size_t i) { return i % 101; });
        to.fill([](size_t) { return -1; });
        kernels.copy_uncached(from.tensor.data, bytes, to.tensor.data + offset);
        to.check("the copy", [&](size_t i) { return i < offset ? -1.f : (i - offset) % 101; });
      }
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  std::vector<unsigned> seeds;
  for (int i = 1; i < count; ++i) seeds.push_back(std::strtoul(arguments[i], nullptr, 10));
  if (seeds.empty()) seeds = {1, 2};

  for (const unsigned seed : seeds) {
    for (const int size : {1, 2, 3, 5}) {
      const auto segment = std::make_shared<Segment>(seed, Exchange::segment_bytes(size));
      std::vector<std::thread> threads;
      for (int rank = 0; rank < size; ++rank) {
        threads.emplace_back(run_a_rank, segment, rank, size, seed * 10 + size);
      }
      for (auto& thread : threads) thread.join();
      std::printf("seed %u, %d ranks: right\n", seed, size);
    }
    stress_gpu_kernels(seed);
  }
  stall();
  copy_past_the_cache();
  stress_waiting();
}
