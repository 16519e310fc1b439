#include "kernels.h"

#include <stdexcept>

namespace paddle_comm {

// Defined in isa/.
namespace portable { Reduce reduce(DType, Op); AddRmsNorm add_rms_norm(DType); }
namespace avx2 { Reduce reduce(DType, Op); AddRmsNorm add_rms_norm(DType); }
namespace avx512 { Reduce reduce(DType, Op); AddRmsNorm add_rms_norm(DType); }

std::vector<Kernels> available_kernels() {
  std::vector<Kernels> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    found.push_back({"avx512", avx512::reduce, avx512::add_rms_norm});
  }
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2")) found.push_back({"avx2", avx2::reduce, avx2::add_rms_norm});
#endif
  found.push_back({"portable", portable::reduce, portable::add_rms_norm});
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
