#include "kernels.h"

#include <stdexcept>

namespace paddle_comm {

// isa/ defines these, once in each instruction set's namespace.
#define DECLARE_KERNELS(isa)                                                           \
  namespace isa {                                                                      \
  Copy copy, copy_uncached;                                                            \
  Refill refill;                                                                       \
  Reduce reduce(DType, Op);                                                            \
  AddRmsNorm add_rms_norm(DType);                                                      \
  constexpr Kernels kKernels{#isa, copy, copy_uncached, refill, reduce, add_rms_norm}; \
  }
DECLARE_KERNELS(portable)
#ifdef __x86_64__
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(avx512)
#endif

std::vector<Kernels> available_kernels() {
  std::vector<Kernels> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    found.push_back(avx512::kKernels);
  }
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2")) found.push_back(avx2::kKernels);
#endif
  found.push_back(portable::kKernels);
  return found;
}

Kernels find_kernels(const std::string& name) {
  std::string choices;
  for (const Kernels& kernels : available_kernels()) {
    if (name.empty() || name == kernels.name) return kernels;
    choices += std::string(choices.empty() ? "" : ", ") + kernels.name;
  }
  throw std::invalid_argument("PADDLE_COMM_ISA is '" + name + "', and this processor has " +
                              choices);
}

}  // namespace paddle_comm
