// Describes the collective that a rank is calling. The ranks compare their calls before any tensor
// changes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensor.h"

namespace paddle_comm {

enum class Op : uint8_t { kSum, kAverage, kMax, kMin, kProduct };

enum class Collective : uint8_t {
  kAllReduce,
  kAllReduceRmsNorm,
  kReduceScatter,
  kAllGather,
  kAllToAll,
  kBroadcast,
  kBarrier,
  kReduce,
  kGather,
  kScatter,
  kSend,
  kRecv,
  kEmpty,
  kExternal,  // runs on another backend, and is identified only by a description
};

const char* name_of(Collective collective);

class Call {
 public:
  // `root` is the rank that is the source or the destination.
  explicit Call(Collective collective, const Tensor* tensor = nullptr, Op op = Op::kSum,
                int root = 0, int axis = 0);
  explicit Call(std::string_view text);

  // Writes only the words in use, which usually fit in one cache line.
  void copy_to(Call& other) const;
  bool matches(const Call& other) const;
  std::string describe() const;
  // Returns the dtype and the shape, such as `float32[2, 3]`.
  std::string tensor() const;

 private:
  static constexpr int kMaxWords = 29;

  struct Head {
    Collective collective;
    Op op;
    DType dtype;
    int32_t root;
    int16_t axis;
    int16_t word_count;
  } head_;
  int64_t words_[kMaxWords];  // the shape, or the text
};

// These return the cause of a fault, from the names of two ranks and what each of them passed.
std::string call_mismatch(const std::string& first_rank, const Call& first,
                          const std::string& other_rank, const Call& other);
std::string message_mismatch(const std::string& sender, const std::string& sent,
                             const std::string& receiver, const std::string& expected);

}  // namespace paddle_comm
