// The arguments of a kernel of Paddle's older kind, as `send_v2` and `recv_v2` still are.
#pragma once

#include "paddle/phi/core/kernel_context.h"

// Paddle's wheel exports these functions, but lacks their header.
namespace paddle::framework {

class ExecutionContext : public phi::KernelContext {
 public:
  virtual ~ExecutionContext();

  template <class T>
  const std::vector<const T*> MultiInput(const std::string& name) const;
  template <class T>
  std::vector<T*> MultiOutput(const std::string& name) const;

  template <class T>
  const T& attribute(const std::string& name) const {
    return *static_cast<const T*>(GetAttr(name));
  }

 private:
  // Returns a variant, which starts with its value.
  const void* GetAttr(const std::string& name) const;
};

}  // namespace paddle::framework
