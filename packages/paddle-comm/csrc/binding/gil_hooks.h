#pragma once

#include <Python.h>
#include <unistd.h>

#include <utility>

#include "membership.h"

namespace paddle_comm {

// Reacquiring the GIL from a busy thread takes milliseconds, so a short call keeps the GIL.
class GilHooks : public WaitHooks {
 public:
  static constexpr size_t kKeepGilBytes = 128 << 10;

  void before_long_wait() override {
    if (!released_) released_ = PyEval_SaveThread();
  }
  bool is_interrupted() override {
    reacquire();
    if (PyErr_CheckSignals() != 0) return true;
    before_long_wait();
    return false;
  }
  void reacquire() {
    try {
      if (released_) PyEval_RestoreThread(std::exchange(released_, nullptr));
    } catch (...) {  // Python is exiting, and unwinding this daemon thread would abort it
      for (;;) pause();
    }
  }

 private:
  PyThreadState* released_ = nullptr;
};

}  // namespace paddle_comm
