// Describes the collective that a rank is calling. The ranks compare their calls before any tensor
// changes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensor.h"

namespace paddle_comm {

enum class Op : uint8_t { kSum, kAverage, kMax, kMin };

enum class Collective : uint8_t {
  kAllReduce,
  kAllReduceRmsNorm,
  kReduceScatter,
  kAllGather,
  kAllToAll,
  kBroadcast,
  kBarrier,
  kExternal,  // runs on another backend, and is identified only by a description
};

const char* name_of(Collective collective);

class Call {
 public:
  // `index` is the axis, or the source of a broadcast.
  explicit Call(Collective collective, const Tensor* tensor = nullptr, Op op = Op::kSum,
                int index = 0);
  explicit Call(std::string_view text);

  // Writes only the words in use, which usually fit in one cache line.
  void copy_to(Call& other) const;
  bool matches(const Call& other) const;
  std::string describe() const;

 private:
  static constexpr int kMaxWords = 29;

  struct Head {
    Collective collective;
    Op op;
    DType dtype;
    int32_t index;
    int32_t word_count;
  } head_;
  int64_t words_[kMaxWords];  // the shape, or the text
};

}  // namespace paddle_comm
