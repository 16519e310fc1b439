// Transfers between hosts, with the timeout and the fault reports that shared memory has.
//
// The rank that first sees a fault tells all others. They would otherwise blame that rank, when it
// raises and exits.
#pragma once

#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "membership.h"
#include "network_link.h"
#include "waiting.h"

namespace paddle_comm {

// Several threads may use it at once, for different peers or tags.
class Network {
 public:
  enum Tag { kFault, kCollective, kMessage };
  struct Piece {
    int peer;
    Span span;
  };

  Network(std::unique_ptr<Link> link, Membership member);
  ~Network();

  const Membership& member() const { return member_; }

  // Runs the transfers at once, under one timeout. `duty` is what a peer fails to do, as in "send
  // to rank 0".
  void transfer(Tag tag, const std::vector<Piece>& sends, const std::vector<Piece>& receives,
                const std::string& duty);

  void throw_if_failed() const;
  void record_fault(const std::string& cause);
  [[noreturn]] void fail(const std::string& cause);

 private:
  struct Wait {
    Link::Transfer* transfer;
    StallTimer* stall;
  };

  bool wait(Link::Transfer& transfer, StallTimer& stall);
  bool adopt_fault(const std::string& cause);
  void tell_peers(const std::string& cause);
  void listen();
  void watch();

  const std::unique_ptr<Link> link_;
  const Membership member_;

  mutable std::mutex mutex_;  // guards the fields below, but for the threads
  std::condition_variable changed_;
  std::string failure_;
  std::list<Wait> waits_;
  Link::Transfer* listening_ = nullptr;
  bool is_closing_ = false;
  std::mutex telling_;  // held while a fault is on its way to the peers
  std::thread listener_, watchdog_;
};

}  // namespace paddle_comm
