// Allocates Paddle's tensors, and reads them through DLPack's C table, which takes nanoseconds.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "dlpack.h"
#include "errors.h"
#include "tensor.h"

namespace paddle_comm {

namespace nb = nanobind;

class PaddleTensors {
 public:
  // `allocate(shape, dtype, place)` makes a tensor of `type`.
  PaddleTensors(nb::type_object type, nb::object allocate, nb::object cpu)
      : type_(std::move(type)), allocate_(std::move(allocate)), cpu_(std::move(cpu)) {
    const auto capsule = nb::getattr(type_, "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kCapsuleName)) {
      throw nb::import_error("paddle-comm needs Paddle 3.3 or later");
    }
    const void* table = PyCapsule_GetPointer(capsule.ptr(), kCapsuleName);
    api_ = static_cast<const dlpack::ExchangeApi*>(table);
    if (api_->major != dlpack::kMajorVersion || !api_->borrow || !api_->import_owned) {
      throw nb::import_error("this Paddle's DLPack interface is unknown. Upgrade paddle-comm.");
    }
  }

  // Fills `tensor`. Returns false for anything but a tensor whose values are in host memory.
  bool read(nb::handle object, Tensor& tensor) const {
    auto* type = reinterpret_cast<PyTypeObject*>(type_.ptr());
    if (!PyObject_TypeCheck(object.ptr(), type)) return false;
    dlpack::Tensor raw;
    if (api_->borrow(object.ptr(), &raw) != 0) {
      PyErr_Clear();
      return false;
    }
    if (raw.device_type != dlpack::kCpu || raw.ndim < 0 || raw.ndim >= kMaxDims) return false;

    tensor.data = static_cast<std::byte*>(raw.data) + raw.byte_offset;
    tensor.dtype = {raw.code, raw.bits};
    tensor.ndim = raw.ndim;
    int64_t row_major = 1;
    for (int dim = raw.ndim - 1; dim >= 0; --dim) {
      tensor.shape[dim] = raw.shape[dim];
      tensor.strides[dim] = raw.strides ? raw.strides[dim] : row_major;
      row_major *= raw.shape[dim];
    }
    return raw.data || row_major == 0;
  }

  // These three return false for any object for which `read` does.
  bool read_writable(nb::handle object, Tensor& tensor) const {
    return read(object, tensor) && !tensor.overlaps_itself();
  }
  bool overlaps_itself(nb::handle object) const {
    Tensor tensor;
    return read(object, tensor) && tensor.overlaps_itself();
  }
  bool overlap(nb::handle first, nb::handle second) const {
    Tensor a, b;
    return read(first, a) && read(second, b) && a.overlaps(b);
  }

  // Returns a new contiguous tensor with the dtype of `like` and the shape of `tensor`. `tensor`
  // becomes a view of the new tensor.
  nb::object make(nb::handle like, Tensor& tensor) const {
    nb::list shape;
    for (int dim = 0; dim < tensor.ndim; ++dim) shape.append(tensor.shape[dim]);
    nb::object made = allocate_(shape, like.attr("dtype"), cpu_);
    if (!read(made, tensor)) throw nb::type_error("a graph cannot take an eager tensor here");
    return made;
  }

  // Like `make`, in `memory`, which the new tensor keeps alive.
  nb::object wrap(std::shared_ptr<std::byte> memory, Tensor& tensor) const {
    struct Owner {
      std::shared_ptr<std::byte> memory;
      Tensor view;
      dlpack::Owned owned;
    };
    tensor = tensor.contiguous_at(memory.get());
    auto* owner = new Owner{std::move(memory), tensor, {}};
    Tensor& view = owner->view;
    const auto release = [](dlpack::Owned* self) { delete static_cast<Owner*>(self->owner); };
    const dlpack::Tensor raw{
        view.data,  dlpack::kCpu, 0, view.ndim, view.dtype.code, view.dtype.bits, 1,
        view.shape, view.strides, 0};
    owner->owned = {dlpack::kMajorVersion, 0, owner, release, 0, raw};
    void* made = nullptr;
    if (api_->import_owned(&owner->owned, &made) != 0) throw nb::python_error();
    return nb::steal(static_cast<PyObject*>(made));
  }

 private:
  static constexpr const char* kCapsuleName = "dlpack_exchange_api";

  nb::type_object type_;
  nb::object allocate_, cpu_;
  const dlpack::ExchangeApi* api_;
};

}  // namespace paddle_comm
