// The Python binding. It reads tensors through DLPack's C table, which takes nanoseconds.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "collectives.h"
#include "dlpack.h"
#include "errors.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace paddle_comm {
namespace {

const dlpack::ExchangeApi& exchange_api(nb::handle tensor) {
  static PyTypeObject* known_type = nullptr;
  static const dlpack::ExchangeApi* known_api = nullptr;
  if (Py_TYPE(tensor.ptr()) == known_type) return *known_api;

  const nb::object capsule = nb::getattr(tensor.type(), "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    throw nb::type_error((std::string("expected a tensor of Paddle 3.3 or later, not ") +
                          Py_TYPE(tensor.ptr())->tp_name).c_str());
  }
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api->major != dlpack::kMajorVersion || !api->borrow) {
    throw CommError("this Paddle's DLPack interface is unknown. Upgrade paddle-comm.");
  }
  known_type = reinterpret_cast<PyTypeObject*>(tensor.type().inc_ref().ptr());
  known_api = api;
  return *api;
}

// Empty for a tensor that is not in host memory.
std::optional<Tensor> read_tensor(nb::handle object) {
  dlpack::Tensor raw;
  if (exchange_api(object).borrow(object.ptr(), &raw) != 0) throw nb::python_error();
  if (raw.device_type != dlpack::kCpu) return std::nullopt;
  if (raw.ndim > kMaxDims) throw nb::value_error("a tensor may have at most 12 dimensions");

  Tensor tensor;
  tensor.data = static_cast<std::byte*>(raw.data) + raw.byte_offset;
  tensor.dtype = {raw.code, raw.bits};
  tensor.ndim = raw.ndim;
  int64_t row_major = 1;
  for (int dim = raw.ndim - 1; dim >= 0; --dim) {
    tensor.shape[dim] = raw.shape[dim];
    tensor.strides[dim] = raw.strides ? raw.strides[dim] : row_major;
    row_major *= raw.shape[dim];
  }
  if (!raw.data && tensor.bytes() != 0) throw nb::value_error("the tensor has no memory yet");
  return tensor;
}

bool python_was_interrupted() {
  nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

class SharedMemory {
 public:
  SharedMemory(int rank, std::vector<int> ranks, double timeout, const std::string& isa,
               uint64_t token, int pid, int fd) {
    const Kernels kernels = find_kernels(isa);
    const size_t bytes = Exchange::segment_bytes(ranks.size());
    auto segment = rank == 0 ? std::make_unique<Segment>(token, bytes)
                             : std::make_unique<Segment>(token, bytes, pid, fd);
    Membership membership{rank, std::move(ranks), timeout, python_was_interrupted};
    core_.emplace(Exchange(std::move(segment), std::move(membership)), kernels);
  }

  int fd() { return idle_core().exchange().segment().fd(); }
  const char* isa() { return idle_core().kernels().name; }

  bool all_reduce(nb::handle object) {
    const auto tensor = read_tensor(object);
    if (tensor) run([&](Collectives& core) { core.all_reduce(*tensor); });
    return tensor.has_value();
  }

  void announce_all_reduce(nb::handle object) {
    const auto tensor = read_tensor(object);
    if (tensor) run([&](Collectives& core) { core.announce_all_reduce(*tensor); });
  }

  bool all_to_all(nb::handle input_object, nb::handle output_object) {
    const auto input = read_tensor(input_object), output = read_tensor(output_object);
    if (!input) return false;
    if (!output || output->bytes() != input->bytes() || !output->is_contiguous()) {
      throw nb::value_error("the output must be a contiguous CPU tensor of the input's size");
    }
    run([&](Collectives& core) { core.all_to_all(*input, *output); });
    return true;
  }

  void barrier() { run([](Collectives& core) { core.barrier(); }); }

  void close() {
    if (core_) idle_core();
    core_.reset();
  }

 private:
  Collectives& idle_core() {
    if (!core_) throw CommError("this communicator is closed");
    if (busy_) throw CommError("this communicator is in another call. Give each thread its own.");
    return *core_;
  }

  template <class Work>
  void run(Work work) {
    Collectives& core = idle_core();
    struct Busy {
      bool& flag;
      ~Busy() { flag = false; }
    } busy{busy_ = true};
    try {
      nb::gil_scoped_release no_gil;
      work(core);
    } catch (const Interrupted&) {
      throw nb::python_error();  // which the signal's handler raised
    }
  }

  std::optional<Collectives> core_;
  bool busy_ = false;  // guarded by the GIL
};

}  // namespace
}  // namespace paddle_comm

NB_MODULE(_native, module) {
  using namespace paddle_comm;

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const CommError& error) {
      const nb::object type = nb::module_::import_("paddle_comm._errors").attr("CommError");
      PyErr_SetString(type.ptr(), error.what());
    }
  });

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels& kernels : available_kernels()) names.push_back(kernels.name);
    return names;
  });

  nb::class_<SharedMemory>(module, "SharedMemory")
      .def(nb::init<int, std::vector<int>, double, const std::string&, uint64_t, int, int>(),
           "rank"_a, "ranks"_a, "timeout"_a, "isa"_a, "token"_a, "pid"_a, "fd"_a)
      .def_prop_ro("fd", &SharedMemory::fd)
      .def_prop_ro("isa", &SharedMemory::isa)
      .def("all_reduce", &SharedMemory::all_reduce)
      .def("announce_all_reduce", &SharedMemory::announce_all_reduce)
      .def("all_to_all", &SharedMemory::all_to_all)
      .def("barrier", &SharedMemory::barrier)
      .def("close", &SharedMemory::close);
}
