#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

inline void expect(bool ok, const std::string& what) {
  if (ok) return;
  std::fprintf(stderr, "FAILED: %s\n", what.c_str());
  std::_Exit(1);
}

void stress_gpu_kernels(unsigned seed);
void stress_waiting();
