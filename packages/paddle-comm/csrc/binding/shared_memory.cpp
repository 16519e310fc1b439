#include "shared_memory.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>

#include "shared_buffer.h"

namespace paddle_comm {
namespace {

// No machine has this much memory, and a size below it cannot overflow.
constexpr double kMaxBytes = 0x1p60;

bool same_dtype_and_shape(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim);
}

bool read_axis(nb::handle object, const Tensor& tensor, int& axis) {
  if (!nb::try_cast(object, axis) || axis < -tensor.ndim || axis >= tensor.ndim) return false;
  if (axis < 0) axis += tensor.ndim;
  return true;
}

void check_size(const Tensor& tensor) {
  const double bytes = std::accumulate(tensor.shape, tensor.shape + tensor.ndim,
                                       1.0 * tensor.dtype.bytes(), std::multiplies<double>());
  if (bytes > kMaxBytes) throw std::bad_alloc();
}

std::vector<Span> split_rows(std::byte* data, size_t row_bytes, const std::vector<int64_t>& rows) {
  std::vector<Span> blocks;
  for (const int64_t count : rows) {
    blocks.push_back({data, count * row_bytes});
    data += count * row_bytes;
  }
  return blocks;
}

int64_t sum(const std::vector<int64_t>& rows) {
  return std::accumulate(rows.begin(), rows.end(), int64_t{0});
}

}  // namespace

SharedMemory::SharedMemory(PaddleTensors tensors, int rank, std::vector<int> ranks, double timeout,
                           const std::string& isa, uint64_t token, int pid, int fd)
    : tensors_(std::move(tensors)), kernels_(find_kernels(isa)), rank_(rank), size_(ranks.size()) {
  const size_t bytes = Exchange::segment_bytes(size_);
  auto segment = size_ == 1  ? std::make_shared<Segment>(bytes)
                 : rank == 0 ? std::make_shared<Segment>(token, bytes)
                             : std::make_shared<Segment>(token, bytes, pid, fd);
  Exchange exchange(std::move(segment), {rank, std::move(ranks), timeout}, gil_);
  Channels channels(exchange.peers());
  open_.emplace(Open{Collectives(std::move(exchange), kernels_), std::move(channels),
                     std::make_shared<ResultPool>()});
}

std::map<std::string, SharedMemory::Count> SharedMemory::counts() const {
  std::map<std::string, Count> by_name;
  for (int i = 0; i < kCounted; ++i) by_name[name_of(Collective(i))] = counts_[i];
  return by_name;
}

bool SharedMemory::all_reduce(Object object, int op) {
  Tensor tensor;
  return tensors_.read_writable(object, tensor) && kernels_.reduce(tensor.dtype, Op(op)) &&
         run(Collective::kAllReduce, tensor.bytes(),
             [&](Open& open) { open.collectives.all_reduce(tensor, Op(op)); });
}

bool SharedMemory::all_reduce_rms_norm(Object values, Object residuals, Object weights,
                                       Object epsilon_object) {
  Tensor tensor, residual, weight;
  double epsilon;
  const bool valid =
      tensors_.read_writable(values, tensor) && tensors_.read_writable(residuals, residual) &&
      tensors_.read(weights, weight) && nb::try_cast(epsilon_object, epsilon) && epsilon >= 0 &&
      kernels_.add_rms_norm(tensor.dtype) && same_dtype_and_shape(tensor, residual) &&
      weight.dtype == tensor.dtype && weight.ndim == 1 && tensor.ndim > 0 &&
      weight.shape[0] == tensor.shape[tensor.ndim - 1] && !tensor.overlaps(residual) &&
      !tensor.overlaps(weight) && !residual.overlaps(weight);
  return valid && run(Collective::kAllReduceRmsNorm, tensor.bytes(), [&](Open& open) {
           open.collectives.all_reduce_rms_norm(tensor, residual, weight, epsilon);
         });
}

bool SharedMemory::reduce(Object object, Object destination, int op) {
  Tensor tensor;
  int root;
  return tensors_.read_writable(object, tensor) && kernels_.reduce(tensor.dtype, Op(op)) &&
         read_rank(destination, root) && run(Collective::kReduce, tensor.bytes(), [&](Open& open) {
           open.collectives.reduce(tensor, Op(op), root);
         });
}

bool SharedMemory::broadcast(Object object, Object source) {
  Tensor tensor;
  int root;
  return tensors_.read_writable(object, tensor) && read_rank(source, root) &&
         run(Collective::kBroadcast, tensor.bytes(),
             [&](Open& open) { open.collectives.broadcast(tensor, root); });
}

bool SharedMemory::send(Object object, Object destination) {
  Tensor tensor;
  int peer;
  return tensors_.read(object, tensor) && read_rank(destination, peer) && peer != rank_ &&
         run(Collective::kSend, tensor.bytes(),
             [&](Open& open) { open.channels.send(tensor, peer, gil_); });
}

bool SharedMemory::recv(Object object, Object source) {
  Tensor tensor;
  int peer;
  return tensors_.read_writable(object, tensor) && read_rank(source, peer) && peer != rank_ &&
         run(Collective::kRecv, tensor.bytes(),
             [&](Open& open) { open.channels.receive(tensor, peer, gil_); });
}

nb::object SharedMemory::reduce_scatter(Object object, int op, Object axis_object, Object out) {
  Tensor input, shard;
  int axis;
  if (!tensors_.read(object, input) || !kernels_.reduce(input.dtype, Op(op)) ||
      !shard_shape(shard = input, axis_object, axis)) {
    return nb::none();
  }
  return run_into(out, shard, object, &input, Collective::kReduceScatter, input.bytes(),
                  [&](Collectives& core, const Tensor& output) {
                    core.reduce_scatter(input, output, Op(op), axis);
                  });
}

nb::object SharedMemory::all_gather(Object object, Object axis_object, Object out) {
  Tensor input, joined;
  int axis;
  if (!tensors_.read(object, input) || !joined_shape(joined = input, axis_object, axis)) {
    return nb::none();
  }
  return run_into(
      out, joined, object, &input, Collective::kAllGather, input.bytes(),
      [&](Collectives& core, const Tensor& output) { core.all_gather(input, output, axis); });
}

nb::object SharedMemory::gather(Object object, Object destination, Object axis_object, Object out) {
  Tensor input, joined;
  int root, axis;
  if (!tensors_.read(object, input) || !read_rank(destination, root) ||
      !joined_shape(joined = input, axis_object, axis)) {
    return nb::none();
  }
  if (rank_ != root) {
    return nb::bool_(run(Collective::kGather, input.bytes(),
                         [&](Open& open) { open.collectives.gather(input, nullptr, root, axis); }));
  }
  return run_into(out, joined, object, &input, Collective::kGather, input.bytes(),
                  [&](Collectives& core, const Tensor& output) {
                    core.gather(input, output.data, root, axis);
                  });
}

nb::object SharedMemory::scatter(Object object, Object source, Object axis_object, Object out) {
  Tensor input, shard;
  int root, axis;
  if (!read_rank(source, root)) return nb::none();
  const bool sends = rank_ == root;
  const bool valid =
      object.is_none() && !sends
          ? tensors_.read(out, shard) && read_axis(axis_object, shard, axis)
          : tensors_.read(object, input) && shard_shape(shard = input, axis_object, axis);
  if (!valid) return nb::none();
  return run_into(out, shard, object, sends ? &input : nullptr, Collective::kScatter, shard.bytes(),
                  [&](Collectives& core, const Tensor& output) {
                    core.scatter(Contiguous(sends ? input : output).data(), output, root, axis);
                  });
}

nb::object SharedMemory::all_to_all(Object object, Object out) {
  Tensor input;
  if (!tensors_.read(object, input) || input.ndim == 0 || input.shape[0] % size_) return nb::none();
  return run_into(out, input, object, &input, Collective::kAllToAll, input.bytes(),
                  [&](Collectives& core, const Tensor& output) { core.all_to_all(input, output); });
}

nb::object SharedMemory::all_to_all_unequal(Object object, Object rows_sent, Object rows_received,
                                            Object out) {
  Tensor input;
  std::vector<int64_t> sent, received;
  if (!tensors_.read(object, input) || input.ndim == 0 || !read_rows(rows_sent, sent) ||
      !read_rows(rows_received, received) || sum(sent) != input.shape[0]) {
    return nb::none();
  }
  Tensor row = input, result = input;
  result.shape[0] = sum(received);
  row.shape[0] = 1;
  const size_t row_bytes = row.bytes();
  row.shape[0] = -1;
  return run_into(out, result, object, &input, Collective::kAllToAll, input.bytes(),
                  [&](Collectives& core, const Tensor& output) {
                    const Contiguous flat(input);
                    core.all_to_all(row, split_rows(flat.data(), row_bytes, sent),
                                    split_rows(output.data, row_bytes, received));
                  });
}

// `like` has the dtype, and each size in `shape` is positive.
nb::object SharedMemory::empty(const std::vector<int64_t>& shape, Object like) {
  Tensor tensor;
  if (!tensors_.read(like, tensor) || shape.size() >= kMaxDims) return nb::none();
  tensor.ndim = std::copy(shape.begin(), shape.end(), tensor.shape) - tensor.shape;
  std::shared_ptr<SharedBuffer> buffer;
  run(Collective::kEmpty, 0, [&](Open& open) {
    check_size(tensor);
    buffer = SharedBuffer::create(open.collectives.exchange(), tensor);
  });
  return tensors_.wrap({buffer, buffer->data()}, tensor);
}

void SharedMemory::barrier() {
  run(Collective::kBarrier, 0,
      [](Open& open) { open.collectives.check_same_call(Call(Collective::kBarrier)); });
}

void SharedMemory::check_same_call(const std::string& text) {
  run(Collective::kExternal, 0, [&](Open& open) { open.collectives.check_same_call(Call(text)); });
}

nb::object SharedMemory::reduce_rows(Object object, int op, int divisor) {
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

void SharedMemory::record_fault(const std::string& cause) {
  if (open_) peers().record_fault(cause);
}

void SharedMemory::flush() {
  if (!open_ || fork_generation() != fork_generation_) return;
  run(Collective::kExternal, 0, [&](Open& open) { open.channels.flush(gil_); });
}

void SharedMemory::close() {
  if (open_ && fork_generation() == fork_generation_) idle();
  open_.reset();
}

SharedMemory::Open& SharedMemory::idle() {
  if (!open_) throw CommError("this communicator is closed");
  if (fork_generation() != fork_generation_ && size_ > 1) {
    throw CommError("this communicator belongs to the process from which this one was forked");
  }
  if (busy_) throw CommError("this communicator is in another call. Give each thread its own.");
  return *open_;
}

bool SharedMemory::read_rank(Object object, int& rank) const {
  return nb::try_cast(object, rank) && 0 <= rank && rank < size_;
}

// These two turn the shape of `tensor` into that of the result.
bool SharedMemory::joined_shape(Tensor& tensor, Object axis_object, int& axis) const {
  if (tensor.ndim == 0) tensor.ndim = tensor.shape[0] = 1;
  if (!read_axis(axis_object, tensor, axis)) return false;
  tensor.shape[axis] *= size_;
  return true;
}

bool SharedMemory::shard_shape(Tensor& tensor, Object axis_object, int& axis) const {
  if (!read_axis(axis_object, tensor, axis) || tensor.shape[axis] % size_) return false;
  tensor.shape[axis] /= size_;
  return true;
}

bool SharedMemory::read_rows(Object object, std::vector<int64_t>& rows) const {
  const auto is_count = [&](int64_t count) { return 0 <= count && count < kMaxBytes / size_; };
  return nb::try_cast(object, rows) && static_cast<int>(rows.size()) == size_ &&
         std::all_of(rows.begin(), rows.end(), is_count);
}

// The peers must learn of the failure, or they would pair their call with this rank's next one.
void SharedMemory::record_out_of_memory() {
  peers().record_fault(peers().member().own_name() + " ran out of memory in a collective");
}

nb::object SharedMemory::make_result(Object like, Tensor& result) {
  try {
    check_size(result);
    if (result.bytes() < ResultPool::kMinBytes) return tensors_.make(like, result);
    return tensors_.wrap(idle().results->allocate(result.bytes()), result);
  } catch (const std::bad_alloc&) {
    record_out_of_memory();
    throw;
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_MemoryError)) record_out_of_memory();
    throw;
  }
}

template <class Work>
bool SharedMemory::run(Collective collective, size_t bytes, Work work) {
  Open& open = idle();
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
    work(open);
  } catch (const Interrupted&) {
    throw nb::python_error();  // the exception that the signal handler raised
  } catch (const std::bad_alloc&) {
    record_out_of_memory();
    throw;
  }
  if (const int index = static_cast<int>(collective); index < kCounted) {
    counts_[index].first += 1;
    counts_[index].second += bytes;
  }
  return true;
}

// Calls work(collectives, output) with a contiguous output of the shape of `result`, which does not
// overlap `input`.
template <class Work>
nb::object SharedMemory::run_into(Object out, Tensor result, Object like, const Tensor* input,
                                  Collective collective, size_t bytes, Work work) {
  if (out.is_none()) {
    nb::object made = make_result(like, result);
    run(collective, bytes, [&](Open& open) { work(open.collectives, result); });
    return made;
  }
  Tensor given;
  if (!tensors_.read_writable(out, given) || !same_dtype_and_shape(given, result))
    return nb::none();
  run(collective, bytes, [&](Open& open) {
    const bool overlaps = input && given.may_overlap(*input);
    const Contiguous flat(given, overlaps ? Contiguous::kReplace : Contiguous::kOverwrite);
    work(open.collectives, given.contiguous_at(flat.data()));
    flat.write_back();
  });
  return nb::borrow(out);
}

}  // namespace paddle_comm
