// The Python binding. A collective returns False or None for arguments that the core does not
// support. Python then raises the error, or uses another backend.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <utility>

#include "collectives.h"
#include "lane.h"
#include "paddle_tensor.h"

namespace paddle_comm {
namespace {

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

bool same_dtype_and_shape(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim);
}

bool read_axis(nb::handle object, const Tensor& tensor, int& axis) {
  if (!nb::try_cast(object, axis) || axis < -tensor.ndim || axis >= tensor.ndim) return false;
  if (axis < 0) axis += tensor.ndim;
  return true;
}

class SharedMemory {
 public:
  SharedMemory(PaddleTensors tensors, int rank, std::vector<int> ranks, double timeout,
               const std::string& isa, uint64_t token, int pid, int fd)
      : tensors_(std::move(tensors)), kernels_(find_kernels(isa)), size_(ranks.size()) {
    const size_t bytes = Exchange::segment_bytes(size_);
    auto segment = size_ == 1  ? std::make_shared<Segment>(bytes)
                   : rank == 0 ? std::make_shared<Segment>(token, bytes)
                               : std::make_shared<Segment>(token, bytes, pid, fd);
    Membership membership{rank, std::move(ranks), timeout};
    core_.emplace(Exchange(std::move(segment), std::move(membership), gil_), kernels_);
  }

  int fd() { return idle_core().exchange().peers()->segment().fd(); }
  const char* isa() const { return kernels_.name; }

  std::map<std::string, std::pair<uint64_t, uint64_t>> counts() const {
    std::map<std::string, std::pair<uint64_t, uint64_t>> by_name;
    for (int i = 0; i < kCounted; ++i) by_name[name_of(Collective(i))] = counts_[i];
    return by_name;
  }

  bool all_reduce(nb::handle object, int op) {
    Tensor tensor;
    return tensors_.read_writable(object, tensor) && kernels_.reduce(tensor.dtype, Op(op)) &&
           run(Collective::kAllReduce, tensor.bytes(), [&] { core_->all_reduce(tensor, Op(op)); });
  }

  bool all_reduce_rms_norm(nb::handle values, nb::handle residuals, nb::handle weights,
                           nb::handle epsilon_object) {
    Tensor tensor, residual, weight;
    double epsilon;
    const bool valid =
        tensors_.read_writable(values, tensor) && tensors_.read_writable(residuals, residual) &&
        tensors_.read(weights, weight) && nb::try_cast(epsilon_object, epsilon) && epsilon >= 0 &&
        kernels_.add_rms_norm(tensor.dtype) && same_dtype_and_shape(tensor, residual) &&
        weight.dtype == tensor.dtype && weight.ndim == 1 && tensor.ndim > 0 &&
        weight.shape[0] == tensor.shape[tensor.ndim - 1] && !tensor.overlaps(residual) &&
        !tensor.overlaps(weight) && !residual.overlaps(weight);
    return valid && run(Collective::kAllReduceRmsNorm, tensor.bytes(),
                        [&] { core_->all_reduce_rms_norm(tensor, residual, weight, epsilon); });
  }

  nb::object reduce_scatter(nb::handle object, int op, nb::handle axis_object) {
    Tensor input;
    int axis;
    if (!tensors_.read(object, input) || !kernels_.reduce(input.dtype, Op(op)) ||
        !read_axis(axis_object, input, axis) || input.shape[axis] % size_) {
      return nb::none();
    }
    Tensor output = input;
    output.shape[axis] /= size_;
    nb::object result = make_result(object, output);
    run(Collective::kReduceScatter, input.bytes(),
        [&] { core_->reduce_scatter(input, output, Op(op), axis); });
    return result;
  }

  nb::object all_gather(nb::handle object, nb::handle axis_object) {
    Tensor input;
    if (!tensors_.read(object, input)) return nb::none();
    Tensor output = input;
    if (input.ndim == 0) output.ndim = output.shape[0] = 1;
    int axis;
    if (!read_axis(axis_object, output, axis)) return nb::none();
    output.shape[axis] *= size_;
    nb::object result = make_result(object, output);
    run(Collective::kAllGather, input.bytes(), [&] { core_->all_gather(input, output, axis); });
    return result;
  }

  nb::object all_to_all(nb::handle object) {
    Tensor input;
    if (!tensors_.read(object, input) || input.ndim == 0 || input.shape[0] % size_) {
      return nb::none();
    }
    Tensor output = input;
    nb::object result = make_result(object, output);
    run(Collective::kAllToAll, input.bytes(), [&] { core_->all_to_all(input, output); });
    return result;
  }

  bool broadcast(nb::handle object, nb::handle source_object) {
    Tensor tensor;
    int source;
    return tensors_.read_writable(object, tensor) && nb::try_cast(source_object, source) &&
           0 <= source && source < size_ &&
           run(Collective::kBroadcast, tensor.bytes(), [&] { core_->broadcast(tensor, source); });
  }

  void barrier() {
    run(Collective::kBarrier, 0, [&] { core_->check_same_call(Call(Collective::kBarrier)); });
  }

  void check_same_call(const std::string& text) {
    run(Collective::kExternal, 0, [&] { core_->check_same_call(Call(text)); });
  }

  nb::object reduce_rows(nb::handle object, int op, int divisor) {
    Tensor rows;
    if (!tensors_.read(object, rows) || !kernels_.reduce(rows.dtype, Op(op)) || rows.ndim != 2 ||
        rows.shape[0] == 0 || !rows.is_contiguous()) {
      throw nb::value_error("reduce_rows needs a contiguous matrix of numbers");
    }
    Tensor total = rows;
    total.ndim = 1;
    total.shape[0] = rows.shape[1];
    nb::object result = tensors_.make(object, total);
    const int count = rows.shape[0];
    std::vector<const std::byte*> sources;
    for (int row = 0; row < count; ++row) sources.push_back(rows.data + row * total.bytes());
    const Reduce reduce = kernels_.reduce(rows.dtype, Op(op));
    reduce({sources.data(), count, &total.data, 1, total.bytes(), divisor});
    return result;
  }

  void check() { idle_core().exchange().peers()->throw_if_failed(); }

  void record_fault(const std::string& cause) {
    if (core_) idle_core().exchange().peers()->record_fault(cause);
  }

  void close() {
    if (core_ && fork_generation() == fork_generation_) idle_core();
    core_.reset();
  }

 private:
  static constexpr int kCounted = static_cast<int>(Collective::kExternal);

  Collectives& idle_core() {
    if (!core_) throw CommError("this communicator is closed");
    if (fork_generation() != fork_generation_ && size_ > 1) {
      throw CommError("this communicator belongs to the process from which this one was forked");
    }
    if (busy_) throw CommError("this communicator is in another call. Give each thread its own.");
    return *core_;
  }

  // The peers must learn of the failure, or they would pair their call with this rank's next one.
  void record_out_of_memory(Exchange& exchange) {
    Peers& peers = *exchange.peers();
    peers.record_fault(peers.member().own_name() + " ran out of memory in a collective");
  }

  nb::object make_result(nb::handle like, Tensor& output) {
    try {
      return tensors_.make(like, output);
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_MemoryError)) record_out_of_memory(idle_core().exchange());
      throw;
    }
  }

  template <class Work>
  bool run(Collective collective, size_t bytes, Work work) {
    Exchange& exchange = idle_core().exchange();
    try {
      struct Busy {
        SharedMemory& self;
        explicit Busy(SharedMemory& memory) : self(memory) { self.busy_ = true; }
        ~Busy() {
          self.gil_.reacquire();
          self.busy_ = false;
        }
      } busy(*this);
      // A single-rank communicator keeps the GIL, so that threads can share it.
      if (bytes > GilHooks::kKeepGilBytes && size_ > 1) gil_.before_long_wait();
      work();
    } catch (const Interrupted&) {
      throw nb::python_error();  // the exception that the signal handler raised
    } catch (const std::bad_alloc&) {
      record_out_of_memory(exchange);
      throw;
    }
    auto& [calls, total] = counts_[static_cast<int>(collective)];
    calls += 1;
    total += bytes;
    return true;
  }

  const PaddleTensors tensors_;
  const Kernels kernels_;
  const int size_;
  const unsigned fork_generation_ = fork_generation();
  GilHooks gil_;
  std::optional<Collectives> core_;
  bool busy_ = false;  // guarded by the GIL
  std::pair<uint64_t, uint64_t> counts_[kCounted + 1] = {};
};

}  // namespace
}  // namespace paddle_comm

NB_MODULE(_native, module) {
  using namespace paddle_comm;
  nb::set_leak_warnings(false);  // Paddle's graphs keep their communicators past the exit

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const CommError& error) {
      const nb::object type = nb::module_::import_("paddle_comm._errors").attr("CommError");
      // A long cause may have been truncated in the middle of a character.
      const char* cause = error.what();
      const auto text = nb::steal(PyUnicode_DecodeUTF8(cause, std::strlen(cause), "replace"));
      PyErr_SetObject(type.ptr(), text.ptr());
    }
  });

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels& kernels : available_kernels()) names.push_back(kernels.name);
    return names;
  });
  module.def("segment_bytes", &Exchange::segment_bytes);

  nb::class_<PaddleTensors>(module, "PaddleTensors")
      .def(nb::init<nb::type_object, nb::object, nb::object>())
      .def("overlaps_itself", &PaddleTensors::overlaps_itself)
      .def("overlap", &PaddleTensors::overlap);

  const auto any = nb::arg().none();
  nb::class_<SharedMemory>(module, "SharedMemory")
      .def(nb::init<PaddleTensors, int, std::vector<int>, double, const std::string&, uint64_t, int,
                    int>())
      .def_prop_ro("fd", &SharedMemory::fd)
      .def_prop_ro("isa", &SharedMemory::isa)
      .def_prop_ro("counts", &SharedMemory::counts)
      .def("all_reduce", &SharedMemory::all_reduce, any, nb::arg())
      .def("all_reduce_rms_norm", &SharedMemory::all_reduce_rms_norm, any, any, any, any)
      .def("reduce_scatter", &SharedMemory::reduce_scatter, any, nb::arg(), any)
      .def("all_gather", &SharedMemory::all_gather, any, any)
      .def("all_to_all", &SharedMemory::all_to_all, any)
      .def("broadcast", &SharedMemory::broadcast, any, any)
      .def("barrier", &SharedMemory::barrier)
      .def("check_same_call", &SharedMemory::check_same_call)
      .def("reduce_rows", &SharedMemory::reduce_rows)
      .def("check", &SharedMemory::check)
      .def("record_fault", &SharedMemory::record_fault)
      .def("close", &SharedMemory::close);
}
