// The bridge's binding. It shares Paddle's own pybind11, so that Paddle takes its groups as its
// own.
//
// This folder holds all that depends on Paddle's ABI. Python imports the module only after it has
// checked that the installed Paddle is the build whose headers were compiled in.
#include "gloo_link.h"
#include "host_transport.h"
#include "network_transport.h"
#include "ops.h"
#include "pybind11/functional.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"
#include "python.h"
#include "redirect.h"

namespace paddle::pybind {
void ThrowExceptionToPython(std::exception_ptr thrown);
}

namespace paddle_comm {
namespace {

namespace py = pybind11;

// Sets Python's exception for one of the core's, and rethrows any other.
void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CommError& error) {
    const py::object type = py::module_::import("paddle_comm._errors").attr("CommError");
    // A long cause may have been truncated in the middle of a character.
    PyObject* text = PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "replace");
    PyErr_SetObject(type.ptr(), py::reinterpret_steal<py::object>(text).ptr());
  } catch (const Interrupted&) {  // the signal handler has set its exception
    if (!PyErr_Occurred()) PyErr_SetNone(PyExc_KeyboardInterrupt);
  }
}

// Paddle's eager ops are bound without pybind11, and would raise an `OSError` for any of these.
void translate_for_eager_ops(std::exception_ptr thrown) {
  try {
    translate(thrown);
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (...) {
    paddle::pybind::ThrowExceptionToPython(thrown);
  }
}

// A host's shared memory, before the ranks know that all of them could open it.
struct Host {
  Host(int rank, std::vector<int> ranks, double timeout, const std::string& isa, uint64_t token,
       int pid, int descriptor) {
    const size_t bytes = Exchange::segment_bytes(ranks.size());
    auto segment = rank == 0 ? std::make_shared<Segment>(token, bytes)
                             : std::make_shared<Segment>(token, bytes, pid, descriptor);
    fd = segment->fd();
    transport = std::make_shared<HostTransport>(std::move(segment),
                                                Membership{rank, std::move(ranks), timeout},
                                                find_kernels(isa), SignalHooks::instance());
  }

  int fd;
  std::shared_ptr<Transport> transport;
};

std::shared_ptr<Group> across_hosts(const std::string& key, int rank, std::vector<int> ranks,
                                    double timeout, const std::string& isa, int id) {
  const Kernels kernels = find_kernels(isa);
  auto link = connect_gloo(key, rank, ranks.size());
  auto transport = std::make_shared<NetworkTransport>(std::move(link),
                                                      Membership{rank, std::move(ranks), timeout},
                                                      kernels, SignalHooks::instance());
  return std::make_shared<Group>(std::move(transport), id);
}

void take_over(GroupForRanks group_for_ranks) {
  replace_kernels(std::move(group_for_ranks));
  redirect(reinterpret_cast<void*>(&paddle::pybind::ThrowExceptionToPython),
           "_ZN6paddle6pybind22ThrowExceptionToPython", "",
           reinterpret_cast<void*>(&translate_for_eager_ops));
}

}  // namespace
}  // namespace paddle_comm

PYBIND11_MODULE(_bridge, module) {
  using namespace paddle_comm;
  const py::call_guard<WithoutGil> unlocked;
  py::register_exception_translator(translate);

  py::class_<Group, dist::ProcessGroup, std::shared_ptr<Group>>(module, "Group")
      .def(
          "synchronize", [](Group& group) { group.scheduler().synchronize(); }, unlocked)
      .def(
          "flush", [](Group& group) { group.scheduler().flush(); }, unlocked)
      .def(
          "close", [](Group& group) { group.scheduler().close(); }, unlocked)
      .def("failure", [](Group& group) { return py::bytes(group.scheduler().failure()); })
      .def(
          "record_fault",
          [](Group& group, const std::string& cause) { group.scheduler().record_fault(cause); },
          unlocked);

  py::class_<Host>(module, "Host")
      .def(py::init<int, std::vector<int>, double, const std::string&, uint64_t, int, int>())
      .def_readonly("fd", &Host::fd)
      .def("group", [](Host& host, int id) { return std::make_shared<Group>(host.transport, id); });

  module.def("across_hosts", &across_hosts);
  module.def("serve_ring", &serve_ring);
  module.def("take_over", &take_over);
}
