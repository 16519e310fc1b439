#pragma once

#include <stdexcept>

namespace paddle_comm {

// Becomes paddle_comm.CommError.
struct CommError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A wait was abandoned because the caller's interrupt check asked for it.
struct Interrupted {};

}  // namespace paddle_comm
