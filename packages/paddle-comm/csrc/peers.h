// What the ranks of one host know of each other: who is alive, and the first fault of any of them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "membership.h"
#include "segment.h"

namespace paddle_comm {

// Several threads may use it at once.
class Peers {
 public:
  // Returns the bytes that it uses at the start of the segment, which are whole pages.
  static size_t bytes(int size);

  Peers(std::shared_ptr<Segment> segment, Membership membership);

  const Membership& member() const { return member_; }
  const Segment& segment() const { return *segment_; }

  bool is_gone(int peer) const;
  // Tells the peers on which core this thread runs.
  void note_own_core();
  // Returns whether a peer last ran on the core that this rank last did.
  bool shares_core(int peer) const;

  // After a failure on any rank, this always throws the first cause.
  void throw_if_failed() const;
  void record_fault(const std::string& cause);
  [[noreturn]] void fail(const std::string& cause);

 private:
  struct Fault;
  struct Process;

  Fault& fault() const;
  Process& process(int peer) const;

  std::shared_ptr<Segment> segment_;
  Membership member_;
  // This rank's own cause, for the moment in which another rank is still writing the first one.
  std::once_flag failing_;
  std::atomic<bool> has_failed_{false};
  std::string failure_;
};

}  // namespace paddle_comm
