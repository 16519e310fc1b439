// Reads Paddle's tensors through DLPack's C table, which takes nanoseconds.
#pragma once

#include <nanobind/nanobind.h>

#include "dlpack.h"
#include "errors.h"
#include "tensor.h"

namespace paddle_comm {

class TensorReader {
 public:
  explicit TensorReader(nanobind::type_object type) : type_(std::move(type)) {
    const auto capsule = nanobind::getattr(type_, "__dlpack_c_exchange_api__", nanobind::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kCapsuleName)) {
      throw nanobind::import_error("paddle-comm needs Paddle 3.3 or later");
    }
    api_ = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
    if (api_->major != dlpack::kMajorVersion || !api_->borrow) {
      throw nanobind::import_error("this Paddle's DLPack interface is unknown. Upgrade paddle-comm.");
    }
  }

  // False for anything but a tensor whose values are in host memory.
  bool read(nanobind::handle object, Tensor& tensor) const {
    if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr()))) return false;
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

 private:
  static constexpr const char* kCapsuleName = "dlpack_exchange_api";

  nanobind::type_object type_;
  const dlpack::ExchangeApi* api_;
};

}  // namespace paddle_comm
