// Paddle calls the bridge on any thread, with or without the GIL.
#pragma once

#include <Python.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "membership.h"

namespace paddle_comm {

// Releases the GIL for its lifetime, if this thread holds it.
class WithoutGil {
 public:
  WithoutGil() : state_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      if (state_) PyEval_RestoreThread(state_);
    } catch (...) {  // Python is exiting, and unwinding this daemon thread would abort it
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

// Runs Python's signal handlers during a wait. One that raises leaves its exception set.
class SignalHooks : public WaitHooks {
 public:
  static SignalHooks& instance() {
    static auto* hooks = new SignalHooks;  // threads may outlive static objects
    return *hooks;
  }

  bool is_interrupted() override {
    // Only the main thread runs them.
    if (syscall(SYS_gettid) != getpid() || !Py_IsInitialized()) return false;
    const PyGILState_STATE state = PyGILState_Ensure();
    const bool has_raised = !PyErr_Occurred() && PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    return has_raised;
  }
};

}  // namespace paddle_comm
