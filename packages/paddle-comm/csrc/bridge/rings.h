// Finds the group that an op runs on, which Paddle calls its ring.
//
// Paddle puts an op's ring on its device context, and expects a context for each ring. A CPU has
// one context for all. So an eager op takes its ring off that context when it ends, and the ops of
// a graph, which keep their contexts, each get their ring's own.
#pragma once

#include <functional>

#include "group.h"
#include "paddle/phi/backends/cpu/cpu_context.h"

namespace paddle_comm {

// Returns the group of some global ranks, and creates it on first use.
using GroupForRanks = std::function<std::shared_ptr<Group>(const std::vector<int64_t>& ranks)>;

// Has `reshard` and the executors use these rings.
void redirect_rings(GroupForRanks group_for_ranks);

// Has the ops whose `ring_id` is the group's id run on it, in place of any earlier group.
void serve_ring(std::shared_ptr<Group> group);

// Selects the ring of the next eager op. Paddle's legacy ops do not do so on a CPU.
void select_ring(int ring_id);

// These throw `CommError` if this rank has no such ring.
Group& group_of(const phi::CPUContext& context);
Group& group_of(int ring_id);

phi::CPUContext& shared_context();

// Runs the body of a kernel.
void run_op(const std::function<void()>& body);

// The executors turn a kernel's exception into a bare `std::exception`. This returns the original.
std::exception_ptr recover_op_error(std::exception_ptr thrown);

}  // namespace paddle_comm
