// Keeps a call from using a tensor that an earlier call of its group has yet to fill.
//
// On NCCL, a rank may start a receive and at once send the same tensor back, since the two share a
// stream. Here they run in different lanes, so the later call waits, but only if the memory is
// shared.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "operand.h"
#include "scheduler.h"

namespace paddle_comm {

class Hazards {
 public:
  // Reads one call's tensors, once the other lanes have filled them.
  class Access {
   public:
    Access(Hazards& hazards, Scheduler& scheduler, int lane, bool is_blocking)
        : hazards_(hazards), scheduler_(scheduler), lane_(lane), is_blocking_(is_blocking) {}

    Operand read(const Operand& operand) {
      for (const Done& done : hazards_.writers_of(operand.view(), lane_)) scheduler_.wait(done);
      return operand;
    }
    Operand read(const phi::DenseTensor& tensor) { return read(Operand(tensor)); }

    Operand write(const Operand& operand) {
      require(!operand.view().overlaps_itself(), "an output's elements share memory, so clone it");
      if (!is_blocking_) outputs_.push_back(operand.view());
      return read(operand);
    }
    Operand write(const phi::DenseTensor& tensor) { return write(Operand(tensor)); }

    void runs_until(const Done& done) {
      const std::lock_guard lock(hazards_.mutex_);
      for (const Tensor& output : outputs_) hazards_.lanes_[lane_].push_back({output, done});
    }

   private:
    Hazards& hazards_;
    Scheduler& scheduler_;
    const int lane_;
    const bool is_blocking_;
    std::vector<Tensor> outputs_;
  };

 private:
  struct Write {
    Tensor output;
    Done done;
  };

  std::vector<Done> writers_of(const Tensor& tensor, int own_lane) {
    const std::lock_guard lock(mutex_);
    std::vector<Done> writers;
    for (auto& [lane, writes] : lanes_) {
      while (!writes.empty() && is_done(writes.front().done)) writes.pop_front();
      if (lane == own_lane) continue;
      for (const Write& write : writes) {
        if (write.output.overlaps(tensor) && !is_done(write.done)) writers.push_back(write.done);
      }
    }
    return writers;
  }

  std::mutex mutex_;
  std::map<int, std::deque<Write>> lanes_;
};

}  // namespace paddle_comm
