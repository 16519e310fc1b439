// The few structures of DLPack 1.x that this module needs: https://dmlc.github.io/dlpack
#pragma once

#include <cstdint>

namespace paddle_comm::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1;

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // null means row-major
  uint64_t byte_offset;
};

// A tensor whose receiver calls `release` when it has done with the memory.
struct Owned {
  uint32_t major, minor;
  void* owner;
  void (*release)(Owned* self);
  uint64_t flags;
  Tensor tensor;
};

// The table behind a tensor class's `__dlpack_c_exchange_api__`.
struct ExchangeApi {
  uint32_t major, minor;
  void *older_api, *allocate, *export_owned;
  int (*import_owned)(Owned* tensor, void** py_object);
  int (*borrow)(void* py_object, Tensor* out);
};

}  // namespace paddle_comm::dlpack
