// The CPU kernels of Paddle's collective ops: those of static graphs, of fleet's tensor-parallel
// layers, and of `reshard`. Paddle's own either raise, or need a gloo context.
#pragma once

namespace paddle_comm {

void replace_kernels();

}  // namespace paddle_comm
