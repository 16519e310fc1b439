// The softmax cross entropy of logits whose classes are sharded evenly over a group.
#pragma once

#include <cmath>

#include "elements.h"
#include "group.h"
#include "paddle/phi/backends/cpu/cpu_context.h"

namespace paddle_comm {

// The rows of a rank's shard of the logits, and each row's label.
class Labels {
 public:
  Labels(const DenseTensor& logits, const DenseTensor& labels, int64_t ignored, int rank, int ranks)
      : labels_(labels), ignored_(ignored) {
    width = logits.dims()[logits.dims().size() - 1];
    rows = width ? logits.numel() / width : 0;
    first_ = rank * width;
    if (labels.numel() != rows) throw std::invalid_argument("it takes one label for each row");
    for (int64_t row = 0; row < rows; ++row) {
      if (is_ignored(row) || (0 <= label(row) && label(row) < width * ranks)) continue;
      throw std::invalid_argument("the label " + std::to_string(label(row)) +
                                  " is not one of the " + std::to_string(width * ranks) +
                                  " classes");
    }
  }

  bool is_ignored(int64_t row) const { return label(row) == ignored_; }
  // Returns the label's column in this shard, or -1 if it is ignored or in another.
  int64_t column(int64_t row) const {
    const int64_t at = label(row) - first_;
    return is_ignored(row) || at < 0 || at >= width ? -1 : at;
  }

  int64_t rows, width;

 private:
  int64_t label(int64_t row) const { return index_at(labels_, row); }

  const DenseTensor& labels_;
  int64_t ignored_, first_;
};

template <class T, class Wide>
void cross_entropy(const phi::CPUContext& context, Group& group, const DenseTensor& logits,
                   const Labels& labels, DenseTensor* softmax, DenseTensor* loss) {
  const int64_t rows = labels.rows, width = labels.width;
  const T* x = logits.data<T>();
  DenseTensor maxima, totals;  // `totals` has each row's sum of exponentials, and its label's logit
  Wide* maximum = context.Alloc<Wide>(&maxima.Resize({rows}));
  Wide* total = context.Alloc<Wide>(&totals.Resize({rows, 2}));
  const auto shifted = [&](int64_t row, int64_t column) {
    return static_cast<Wide>(x[row * width + column]) - maximum[row];
  };

  for (int64_t row = 0; row < rows; ++row) {
    maximum[row] = static_cast<Wide>(*std::max_element(x + row * width, x + (row + 1) * width));
  }
  group.AllReduce(&maxima, maxima, {dist::ReduceOp::MAX}, true);

  for (int64_t row = 0; row < rows; ++row) {
    double sum = 0;
    for (int64_t column = 0; column < width; ++column) sum += std::exp(shifted(row, column));
    total[2 * row] = sum;
    total[2 * row + 1] = labels.column(row) < 0 ? 0 : shifted(row, labels.column(row));
  }
  group.AllReduce(&totals, totals, {dist::ReduceOp::SUM}, true);

  T* probabilities = context.Alloc<T>(softmax);
  T* losses = context.Alloc<T>(loss);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < width; ++column) {
      const Wide probability = std::exp(shifted(row, column)) / total[2 * row];
      probabilities[row * width + column] = static_cast<T>(probability);
    }
    const Wide value = labels.is_ignored(row) ? 0 : std::log(total[2 * row]) - total[2 * row + 1];
    losses[row] = static_cast<T>(value);
  }
}

// Paddle may pass the memory of `softmax` for the result.
template <class T, class Wide>
void cross_entropy_gradient(const phi::CPUContext& context, const DenseTensor& softmax,
                            const Labels& labels, const DenseTensor& loss_gradient,
                            DenseTensor* result) {
  const T* probabilities = softmax.data<T>();
  const T* scales = loss_gradient.data<T>();
  T* gradient = context.Alloc<T>(result);
  for (int64_t row = 0; row < labels.rows; ++row) {
    const Wide scale = labels.is_ignored(row) ? 0 : static_cast<Wide>(scales[row]);
    const int64_t start = row * labels.width, label_column = labels.column(row);
    for (int64_t column = 0; column < labels.width; ++column) {
      const Wide wanted = column == label_column ? 1 : 0;
      const Wide error = static_cast<Wide>(probabilities[start + column]) - wanted;
      gradient[start + column] = static_cast<T>(error * scale);
    }
  }
}

}  // namespace paddle_comm
