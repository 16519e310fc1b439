// The CPU kernels of Paddle's collective ops: those of static graphs, of fleet's tensor-parallel
// layers, and of `reshard`. Paddle's own either raise, or need a gloo context.
#pragma once

#include <functional>

#include "group.h"

namespace paddle_comm {

// Returns the group of some global ranks, and creates it on first use.
using GroupForRanks = std::function<std::shared_ptr<Group>(const std::vector<int64_t>& ranks)>;

void replace_kernels(GroupForRanks group_for_ranks);

// Has the ops whose `ring_id` is the group's id run on it. The group is never freed.
void serve_ring(std::shared_ptr<Group> group);

}  // namespace paddle_comm
