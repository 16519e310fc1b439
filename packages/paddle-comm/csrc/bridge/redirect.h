// Redirects the calls that one of Paddle's libraries makes to its own exported functions.
//
// Paddle's `reshard` calls its CPU kernels directly, and not through any registry. Those calls go
// through the library's table of imports, so rewriting that table works after `import paddle`, and
// affects no other library.
#pragma once

#include <string>

namespace paddle_comm {

enum class Library { kPaddle, kPhi };

// Redirects each function whose mangled name starts with `prefix` and contains `part`, and returns
// one of those functions. Throws `std::runtime_error` if there is none.
void* redirect_address(Library library, const std::string& prefix, const std::string& part,
                       void* replacement);

template <class Function>
Function* redirect(Library library, const std::string& prefix, const std::string& part,
                   Function* replacement) {
  return reinterpret_cast<Function*>(
      redirect_address(library, prefix, part, reinterpret_cast<void*>(replacement)));
}

}  // namespace paddle_comm
