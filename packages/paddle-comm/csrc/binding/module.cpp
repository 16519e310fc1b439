// The Python module `_native`.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "shared_memory.h"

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
      .def("reduce", &SharedMemory::reduce, any, any, nb::arg())
      .def("broadcast", &SharedMemory::broadcast, any, any)
      .def("reduce_scatter", &SharedMemory::reduce_scatter, any, nb::arg(), any, any)
      .def("all_gather", &SharedMemory::all_gather, any, any, any)
      .def("gather", &SharedMemory::gather, any, any, any, any)
      .def("scatter", &SharedMemory::scatter, any, any, any, any)
      .def("all_to_all", &SharedMemory::all_to_all, any, any)
      .def("all_to_all_unequal", &SharedMemory::all_to_all_unequal, any, any, any, any)
      .def("send", &SharedMemory::send, any, any)
      .def("recv", &SharedMemory::recv, any, any)
      .def("empty", &SharedMemory::empty)
      .def("flush", &SharedMemory::flush)
      .def("barrier", &SharedMemory::barrier)
      .def("check_same_call", &SharedMemory::check_same_call)
      .def("reduce_rows", &SharedMemory::reduce_rows)
      .def("check", &SharedMemory::check)
      .def("record_fault", &SharedMemory::record_fault)
      .def("close", &SharedMemory::close);
}
