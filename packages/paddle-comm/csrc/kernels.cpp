#include "kernels.h"

#include <stdexcept>

namespace paddle_comm {

// Defined by kernels_isa.cpp.
namespace portable { Sum sum_for(DType); }
namespace avx2 { Sum sum_for(DType); }
namespace avx512 { Sum sum_for(DType); }

std::vector<Kernels> available_kernels() {
  std::vector<Kernels> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    found.push_back({"avx512", avx512::sum_for});
  }
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2")) found.push_back({"avx2", avx2::sum_for});
#endif
  found.push_back({"portable", portable::sum_for});
  return found;
}

Kernels find_kernels(const std::string& name) {
  std::string choices;
  for (const Kernels& kernels : available_kernels()) {
    if (name.empty() || name == kernels.name) return kernels;
    choices += std::string(choices.empty() ? "" : ", ") + kernels.name;
  }
  throw std::invalid_argument("PADDLE_COMM_ISA is '" + name + "', and this processor has " + choices);
}

}  // namespace paddle_comm
