// Extends `reshard` to the tensors that Paddle's own functions do not take on a CPU.
#pragma once

#include "elements.h"
#include "operand.h"
#include "paddle/phi/core/distributed/auto_parallel/dist_tensor.h"
#include "paddle/phi/core/distributed/auto_parallel/reshard/reshard_function_registry.h"
#include "rings.h"

namespace paddle_comm {

// Reshards 16-bit floats and complex numbers as one or two planes of a dtype that Paddle takes. A
// plane holds each value exactly, and a sum is rounded once, as in the core's own kernels.
class ReshardInPlanes final : public dist::ReshardFunction {
 public:
  std::string Name() override { return "ReshardInPlanes"; }

  bool IsSuitable(const dist::DistTensor& in, const dist::TensorDistAttr&) override {
    const phi::DataType dtype = in.dtype();
    return dtype == phi::DataType::FLOAT16 || dtype == phi::DataType::BFLOAT16 ||
           phi::dtype::ToReal(dtype) != dtype;
  }

  // `out` may be `in`. A rank outside a tensor's mesh has its dtype, and no values.
  void Eval(phi::DeviceContext* context, const dist::DistTensor& in,
            const dist::TensorDistAttr& placement, dist::DistTensor* out) override {
    const phi::DataType dtype = in.dtype();
    for_float_type(phi::dtype::ToReal(dtype), [&](auto element, auto wide) {
      using T = decltype(element);
      using Wide = decltype(wide);
      const int planes = phi::SizeOf(dtype) / sizeof(T);
      const phi::DataType plane_dtype = phi::CppTypeToDataType<Wide>::Type();
      dist::DistTensor source = in, target = *out;
      DenseTensor joined;
      for (int plane = 0; plane < planes; ++plane) {
        DenseTensor values = like(in.value(), plane_dtype);
        convert<T, Wide>(in.value(), plane, planes, values, 0, 1);
        SetValue(&source, values);
        SetValue(&target, DenseTensor());
        dist::ChooseProperReshardFunction(source, placement)
            ->Eval(context, source, placement, &target);
        if (plane == 0) joined = like(target.value(), dtype);
        convert<Wide, T>(target.value(), 0, 1, joined, plane, planes);
      }
      *out = target;
      SetValue(out, joined);
    });
  }

 private:
  static bool has_values(const DenseTensor& tensor) {
    return tensor.initialized() && tensor.numel() > 0;
  }

  static DenseTensor like(const DenseTensor& model, phi::DataType dtype) {
    DenseTensor tensor(has_values(model) ? nullptr : model.Holder(), {dtype, model.dims()});
    if (has_values(model)) shared_context().Alloc(&tensor, dtype);
    return tensor;
  }

  // Each side's elements start at an offset, and are a step apart. Only `from` may be strided.
  template <class From, class To>
  static void convert(const DenseTensor& from, int from_offset, int from_step, DenseTensor& to,
                      int to_offset, int to_step) {
    if (!has_values(from)) return;
    const Operand operand(from);
    const Values values(operand);
    const From* source = reinterpret_cast<const From*>(values.span().data) + from_offset;
    To* target = static_cast<To*>(to.data()) + to_offset;
    for (int64_t i = 0, count = from.numel(); i < count; ++i) {
      target[i * to_step] = static_cast<To>(source[i * from_step]);
    }
  }
};

// Paddle can cut unequal shards only from the whole tensor, and can join them only into that.
class ReshardThroughWhole final : public dist::ReshardFunction {
 public:
  std::string Name() override { return "ReshardThroughWhole"; }

  bool IsSuitable(const dist::DistTensor& in, const dist::TensorDistAttr& placement) override {
    const dist::TensorDistAttr& source = in.dist_attr();
    return source.process_mesh() == placement.process_mesh() && !source.is_replicated() &&
           !placement.is_replicated() &&
           (is_uneven(in.dims(), source) || is_uneven(in.dims(), placement));
  }

  void Eval(phi::DeviceContext* context, const dist::DistTensor& in,
            const dist::TensorDistAttr& placement, dist::DistTensor* out) override {
    dist::TensorDistAttr replicated(common::vectorize(in.dims()));
    replicated.set_process_mesh(placement.process_mesh());
    const auto whole =
        dist::ChooseProperReshardFunction(in, replicated)->Eval(context, in, replicated);
    dist::ChooseProperReshardFunction(*whole, placement)->Eval(context, *whole, placement, out);
  }

 private:
  static bool is_uneven(const phi::DDim& shape, const dist::TensorDistAttr& placement) {
    const auto& mesh_axes = placement.multi_dims_mapping();
    for (int axis = 0; axis < std::min<int>(shape.size(), mesh_axes.size()); ++axis) {
      int64_t shards = 1;
      for (const int64_t each : mesh_axes[axis]) {
        if (each >= 0) shards *= placement.process_mesh().dim_size(each);
      }
      if (shape[axis] % shards) return true;
    }
    return false;
  }
};

// Paddle takes the first function that suits.
inline void extend_reshard() {
  auto& functions = dist::GetReshardFunctionList();
  functions.insert(functions.begin(), std::make_unique<ReshardThroughWhole>());
  functions.insert(functions.begin(), std::make_unique<ReshardInPlanes>());
}

}  // namespace paddle_comm
