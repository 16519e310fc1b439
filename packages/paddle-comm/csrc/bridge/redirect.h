// Redirects the calls that a loaded library makes to its own exported functions.
//
// Paddle's `reshard` calls its CPU kernels directly, and not through any registry. Those calls go
// through the library's table of imports, so rewriting that table works after `import paddle`, and
// affects no other library.
#pragma once

#include <string>

namespace paddle_comm {

// Redirects each function whose mangled name starts with `prefix` and contains `part`, in the
// library that defines `neighbor`. Throws `std::runtime_error` if there is none.
void redirect(const void* neighbor, const std::string& prefix, const std::string& part,
              void* replacement);

}  // namespace paddle_comm
