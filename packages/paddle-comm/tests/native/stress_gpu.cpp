// Runs the CUDA library's own source on the CUDA emulation, with threads as ranks and GPU threads.
//
// Tiny slots make each call take many rounds. Every tensor ends where its allocation does.
#include <random>

#include "cuda/library.cu"
#include "stress.h"

namespace {

void expect_success(const char* cause) { expect(!cause, cause ? cause : ""); }

void expect_fault(PcEndpoint* endpoint, const std::string& words) {
  const char* cause = pc_check(endpoint);
  expect(cause && std::strstr(cause, words.c_str()), "no fault about '" + words + "'");
}

std::vector<PcEndpoint*> make_endpoints(int size, int lanes, int threads, int slot_packs) {
  static auto& kept = *new std::vector<PcEndpoint*>;  // since they last as long as the process
  const int global_ranks[] = {10, 11, 12, 13, 14, 15, 16, 17};
  std::vector<PcEndpoint*> team(size);
  for (int rank = 0; rank < size; ++rank) {
    expect_success(pc_create(&team[rank], 0, rank, size, global_ranks, lanes, threads,
                             size * slot_packs * 16));
    expect_success(pc_set_deadline(team[rank], 120, false));
    kept.push_back(team[rank]);
  }
  for (PcEndpoint* self : team) {
    for (PcEndpoint* peer : team) pc_connect_local(self, peer);
    for (LaneState& lane : self->team.regions[self->team.rank]->lanes) {
      lane.rounds = -20;  // so that the count wraps
    }
  }
  return team;
}

template <class Action>
void on_each_rank(int size, Action action) {
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(action, rank);
  for (auto& thread : threads) thread.join();
}

// Small whole numbers, whose sums every dtype holds exactly.
int value(int rank, size_t index, int step) { return (index * 7 + rank * 3 + step) % 11; }

// float32 or bfloat16, which may start one element past an aligned address.
class Values {
 public:
  template <class Wanted>
  Values(int dtype, size_t count, bool shifted, Wanted wanted)
      : width_(dtype ? 2 : 4),
        count_(count),
        memory_(new char[(count + shifted) * width_]),
        data(memory_.get() + shifted * width_) {
    for (size_t i = 0; i < count; ++i) {
      const uint32_t bits = __float_as_uint(wanted(i)) >> (32 - 8 * width_);
      std::memcpy(data + i * width_, &bits, width_);
    }
  }

  template <class Wanted>
  void check(const char* what, Wanted wanted) const {
    for (size_t i = 0; i < count_; ++i) {
      uint32_t bits = 0;
      std::memcpy(&bits, data + i * width_, width_);
      if (__uint_as_float(bits << (32 - 8 * width_)) == wanted(i)) continue;
      expect(false, std::string(what) + " on the GPU is wrong at element " + std::to_string(i));
    }
  }

 private:
  const size_t width_, count_;
  std::unique_ptr<char[]> memory_;

 public:
  char* const data;
};

void run_a_step(PcEndpoint* self, std::mt19937& script, std::mt19937& own, int step) {
  const int rank = self->team.rank, size = self->team.geometry.ranks;
  const int kind = script() % 3, dtype = script() % 2 * 2, shots = 1 + script() % 2;
  const size_t rows = 1 + script() % 4, columns = 1 + script() % (1 << script() % 8);
  const size_t count = rows * columns * (kind == kTranspose ? size : 1);
  const auto sum = [&](size_t i) {
    int total = 0;
    for (int peer = 0; peer < size; ++peer) total += value(peer, i, step);
    return total;
  };

  // The residual brings every sum to 64, so the norm gives the weight.
  const Values mine(dtype, count, own() % 3 == 0, [&](size_t i) { return value(rank, i, step); });
  const Values other(dtype, count, own() % 3 == 0, [&](size_t i) { return 64 - sum(i); });
  const Values weight(dtype, columns, own() % 3 == 0, [](size_t i) { return i % 5; });
  expect_success(pc_launch(self, nullptr, kind, dtype, shots, mine.data, other.data, weight.data,
                           rows, columns, 0));
  expect_success(pc_check(self));

  if (kind == kAllReduce) {
    mine.check("all_reduce", sum);
  } else if (kind == kAllReduceRmsNorm) {
    other.check("the residual", [](size_t) { return 64; });
    mine.check("the norm", [&](size_t i) { return i % columns % 5; });
  } else {
    other.check("the transpose", [&](size_t i) {
      const size_t row = rank * rows + i / (size * columns);
      return value(i / columns % size, row * columns + i % columns, step);
    });
  }
}

void reduce_ones(PcEndpoint* self, int count) {
  std::vector<float> ones(count, 1);
  expect_success(
      pc_launch(self, nullptr, kAllReduce, 0, 2, ones.data(), nullptr, nullptr, 1, count, 0));
}

// Rank 0's short deadline also ends the wait of rank 1, and then that of the late rank itself.
void miss_a_deadline() {
  const auto team = make_endpoints(3, 2, 2, 4);
  expect_success(pc_set_deadline(team[0], 0.01, false));
  std::thread second(reduce_ones, team[1], 50);
  // Wait for rank 1's flags, so that rank 0 cannot report rank 1 as the late one.
  while (!load_acquire(&team[0]->team.regions[0]->lanes[0].flags[1][1]) ||
         !load_acquire(&team[0]->team.regions[0]->lanes[1].flags[1][1])) {
    between_polls();
  }
  reduce_ones(team[0], 50);
  second.join();
  reduce_ones(team[2], 50);
  for (PcEndpoint* self : team) expect_fault(self, "rank 10 found that rank 12 did not join");
}

// Whatever the sizes, the blocks cover each unit and each byte exactly once, and no block is idle.
void check_block_ranges() {
  for (const Kind kind : {kAllReduce, kAllReduceRmsNorm, kTranspose}) {
    for (const uint32_t rows : {1, 2, 31, 33, 1000, 1 << 14}) {
      for (const uint32_t row_bytes : {2, 14, 16, 18, 8190, 8192, 1 << 16}) {
        const Work work{kind, 1, nullptr, nullptr, nullptr, rows, row_bytes, 0};
        const uint32_t blocks = work.blocks({8, kMaxLanes, kMaxThreads, 1024});
        uint32_t units = 0, bytes = 0;
        for (uint32_t block = 0; block < blocks; ++block) {
          const Range share = work.units_of(block, blocks), span = work.bytes_of(block, blocks);
          expect(share.first == units && share.count > 0 && span.first == bytes,
                 "a block is idle, or its range does not follow the previous one");
          units += share.count, bytes += span.count;
        }
        expect(blocks <= kMaxLanes && units == work.units() && bytes == work.bytes(),
               "the blocks do not cover the tensor");
      }
    }
  }
}

}  // namespace

void stress_gpu_kernels(unsigned seed) {
  check_block_ranges();
  for (const int size : {2, 3, 8}) {
    const auto team = make_endpoints(size, size == 8 ? 2 : 3, size == 2 ? 4 : 2, 3);
    on_each_rank(size, [&](int rank) {
      std::mt19937 script(seed * 10 + size), own(seed * 100 + rank);
      for (int step = 0; step < (size == 8 ? 12 : 40); ++step) {
        if (own() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 2000));
        run_a_step(team[rank], script, own, step);
      }
    });
    on_each_rank(size, [&](int rank) {  // a race to report one fault, with grids that differ
      reduce_ones(team[rank], rank == size - 1 ? 1 : 100);
      expect_fault(team[rank], "differs");
    });
    std::printf("seed %u, %d ranks of the GPU kernels: right\n", seed, size);
  }
  miss_a_deadline();
}
