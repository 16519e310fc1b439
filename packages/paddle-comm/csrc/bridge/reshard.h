// Extends `reshard` to the tensors that Paddle's own functions do not take on a CPU.
#pragma once

#include "elements.h"
#include "operand.h"
#include "paddle/phi/core/distributed/auto_parallel/dist_tensor.h"
#include "paddle/phi/core/distributed/auto_parallel/reshard/reshard_function_registry.h"
#include "paddle/phi/core/distributed/auto_parallel/reshard/reshard_utils.h"
#include "paddle/phi/core/tensor_utils.h"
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

// Returns the mesh's axes along which a tensor's parts are combined by other than a sum.
inline std::vector<int64_t> unsummed_axes(const dist::TensorDistAttr& placement) {
  std::vector<int64_t> axes;
  for (const auto& [axis, op] : placement.partial_status()) {
    if (op != phi::ReduceType::kRedSum) axes.push_back(axis);
  }
  return axes;
}

// Paddle's functions fail on most unequal shards, so this pads them. On the way to a shard, they
// also take a partial average or maximum for a sum, so this goes through the whole tensor.
class ReshardThroughWhole final : public dist::ReshardFunction {
  using Placement = dist::TensorDistAttr;

 public:
  std::string Name() override { return "ReshardThroughWhole"; }

  bool IsSuitable(const dist::DistTensor& in, const Placement& placement) override {
    const Placement& source = in.dist_attr();
    if (source.process_mesh() != placement.process_mesh()) return false;
    if (!dist::IsCurRankInMesh(source.process_mesh())) return false;
    if (padded(in.dims(), source) != in.dims()) return true;
    if (padded(in.dims(), placement) != in.dims()) return true;
    return !source.is_replicated() && !placement.is_replicated() &&
           !(unsummed_axes(source).empty() && unsummed_axes(placement).empty());
  }

  void Eval(phi::DeviceContext* context, const dist::DistTensor& in, const Placement& placement,
            dist::DistTensor* out) override {
    const phi::DDim shape = in.dims();
    Placement replicated(common::vectorize(shape));
    replicated.set_process_mesh(placement.process_mesh());

    // Reshards the values as those of a tensor of `even_shape`.
    const auto step = [&](const DenseTensor& values, const phi::DDim& even_shape,
                          const Placement& from, const Placement& to) {
      if (from.is_replicated() && to.is_replicated()) return values;
      dist::DistTensor source, target;
      SetValue(&source, resized(values, local_shape(even_shape, from)));
      SetDistProps(&source, even_shape, from);
      dist::ChooseProperReshardFunction(source, to)->Eval(context, source, to, &target);
      return target.value();
    };
    const DenseTensor whole =
        resized(step(in.value(), padded(shape, in.dist_attr()), in.dist_attr(), replicated), shape);
    const DenseTensor shard = step(whole, padded(shape, placement), replicated, placement);
    SetValue(out, resized(shard, local_shape(shape, placement)));
    SetDistProps(out, shape, placement);
  }

 private:
  // Paddle's shards are as long as the first, until the elements run out.
  static phi::DDim local_shape(phi::DDim shape, const Placement& placement) {
    const auto& mesh = placement.process_mesh();
    const std::vector<int64_t> own = dist::GetCurRankCoordInMesh(mesh);
    const auto& mesh_axes = placement.multi_dims_mapping();
    for (int axis = 0; axis < std::min<int>(shape.size(), mesh_axes.size()); ++axis) {
      for (const int64_t along : mesh_axes[axis]) {
        if (along < 0) continue;
        const int64_t length = (shape[axis] + mesh.dim_size(along) - 1) / mesh.dim_size(along);
        shape[axis] = std::clamp<int64_t>(shape[axis] - own[along] * length, 0, length);
      }
    }
    return shape;
  }

  // An axis that is split along several of the mesh's is left to Paddle, and counts as one shard.
  static int64_t shard_count(const dist::TensorDistAttr& placement, size_t axis) {
    const auto& mesh_axes = placement.multi_dims_mapping();
    if (axis >= mesh_axes.size() || mesh_axes[axis].size() != 1 || mesh_axes[axis][0] < 0) return 1;
    return placement.process_mesh().dim_size(mesh_axes[axis][0]);
  }

  // Returns the shape that the tensor would have if every shard were as long as the first.
  static phi::DDim padded(phi::DDim shape, const dist::TensorDistAttr& placement) {
    for (int axis = 0; axis < shape.size(); ++axis) {
      const int64_t shards = shard_count(placement, axis);
      if (shape[axis] > 0) shape[axis] = (shape[axis] + shards - 1) / shards * shards;
    }
    return shape;
  }

  // Cuts off the end of each axis, or pads it with zeros.
  static DenseTensor resized(const DenseTensor& tensor, const phi::DDim& shape) {
    if (tensor.dims() == shape) return tensor;
    DenseTensor result;
    allocate_zeros(shared_context(), &result.Resize(shape), tensor.dtype());
    DenseTensor from = tensor, to = result;
    phi::DenseTensorMeta& from_meta = *phi::DenseTensorUtils::GetMutableMeta(&from);
    phi::DenseTensorMeta& to_meta = *phi::DenseTensorUtils::GetMutableMeta(&to);
    for (int axis = 0; axis < shape.size(); ++axis) {
      from_meta.dims[axis] = to_meta.dims[axis] = std::min(shape[axis], tensor.dims()[axis]);
    }
    const Operand source(from), target(to);
    const Values output(target, Contiguous::kOverwrite);
    output.assign(Values(source));
    output.write_back();
    return result;
  }
};

// Paddle fills the other ranks' parts with zeros, which suits only a sum. For an average, a maximum
// or a minimum, each part is the whole.
class ReshardToEqualParts final : public dist::ReshardFunction {
 public:
  std::string Name() override { return "ReshardToEqualParts"; }

  bool IsSuitable(const dist::DistTensor& in, const dist::TensorDistAttr& placement) override {
    return in.dist_attr().process_mesh() == placement.process_mesh() &&
           in.dist_attr().is_replicated() && !unsummed_axes(placement).empty();
  }

  void Eval(phi::DeviceContext* context, const dist::DistTensor& in,
            const dist::TensorDistAttr& placement, dist::DistTensor* out) override {
    for (const auto& [axis, op] : placement.partial_status()) {
      require(op != phi::ReduceType::kRedProd, "a tensor cannot be split into a partial product");
    }
    const phi::DDim shape = in.dims();
    dist::TensorDistAttr copies = placement;
    copies.clean_partial_dims(unsummed_axes(placement));
    if (copies.is_replicated()) {
      SetValue(out, in.value());
    } else {
      dist::ChooseProperReshardFunction(in, copies)->Eval(context, in, copies, out);
    }
    SetDistProps(out, shape, placement);
  }
};

// Paddle takes the first function that suits.
inline void extend_reshard() {
  auto& functions = dist::GetReshardFunctionList();
  functions.insert(functions.begin(), std::make_unique<ReshardThroughWhole>());
  functions.insert(functions.begin(), std::make_unique<ReshardToEqualParts>());
  functions.insert(functions.begin(), std::make_unique<ReshardInPlanes>());
}

}  // namespace paddle_comm
