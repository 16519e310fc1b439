#pragma once

#include <stdexcept>

namespace paddle_comm {

// Becomes paddle_comm.CommError.
struct CommError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Thrown when WaitHooks::is_interrupted ends a wait.
struct Interrupted {};

}  // namespace paddle_comm
