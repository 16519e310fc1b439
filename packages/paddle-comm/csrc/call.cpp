#include "call.h"

#include <algorithm>
#include <cstring>

namespace paddle_comm {

const char* name_of(Collective collective) {
  static const char* const names[] = {"all_reduce",     "all_reduce_rms_norm",
                                      "reduce_scatter", "all_gather",
                                      "all_to_all",     "broadcast",
                                      "barrier",        "reduce",
                                      "gather",         "scatter",
                                      "send",           "recv",
                                      "empty"};
  return names[static_cast<int>(collective)];
}

Call::Call(Collective collective, const Tensor* tensor, Op op, int root, int axis)
    : head_{collective, op, {}, root, static_cast<int16_t>(axis), 0} {
  if (!tensor) return;
  head_.dtype = tensor->dtype;
  head_.word_count = tensor->ndim;
  for (int dim = 0; dim < tensor->ndim; ++dim) words_[dim] = tensor->shape[dim];
}

Call::Call(std::string_view text)
    : head_{Collective::kExternal, Op::kSum, {}, 0, 0, kMaxWords}, words_{} {
  text.copy(reinterpret_cast<char*>(words_), sizeof words_ - 1);
}

void Call::copy_to(Call& other) const {
  other.head_ = head_;
  std::copy_n(words_, head_.word_count, other.words_);
}

bool Call::matches(const Call& other) const {
  static_assert(std::has_unique_object_representations_v<Head>);
  return std::memcmp(&head_, &other.head_, sizeof head_) == 0 &&
         std::equal(words_, words_ + head_.word_count, other.words_);
}

std::string Call::describe() const {
  static const char* const ops[] = {"", "(op=avg)", "(op=max)", "(op=min)", "(op=prod)"};
  if (head_.collective == Collective::kExternal) return reinterpret_cast<const char*>(words_);
  std::string text = name_of(head_.collective);
  if (head_.collective == Collective::kBarrier) return text;

  text += ops[static_cast<int>(head_.op)];
  if (head_.collective == Collective::kBroadcast || head_.collective == Collective::kScatter) {
    text += "(src=" + std::to_string(head_.root) + ")";
  } else if (head_.collective == Collective::kReduce || head_.collective == Collective::kGather) {
    text += "(dst=" + std::to_string(head_.root) + ")";
  }
  if (head_.axis != 0) text += "(axis=" + std::to_string(head_.axis) + ")";
  return text + " on " + tensor();
}

std::string Call::tensor() const {
  std::string text = head_.dtype.name() + "[";
  for (int dim = 0; dim < head_.word_count; ++dim) {
    text += (dim ? ", " : "") + (words_[dim] < 0 ? "*" : std::to_string(words_[dim]));
  }
  return text + "]";
}

std::string call_mismatch(const std::string& first_rank, const Call& first,
                          const std::string& other_rank, const Call& other) {
  return "the ranks disagree: " + first_rank + " called " + first.describe() + ", and " +
         other_rank + " called " + other.describe();
}

std::string message_mismatch(const std::string& sender, const std::string& sent,
                             const std::string& receiver, const std::string& expected) {
  return "the ranks disagree: " + sender + " sent " + sent + ", and " + receiver + " expected " +
         expected;
}

}  // namespace paddle_comm
