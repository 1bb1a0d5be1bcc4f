// The kernels that Python calls. Each is specified by the function of the same name in lasar_kernels, and takes those
// of its arguments that it needs, then its outputs, then the number of threads.
//
// Every kernel is compiled once for each instruction set, into the namespace LASAR_ISA.
#pragma once

#include "tensor.h"

namespace lasar {
namespace LASAR_ISA {

void pool_forward(Tensor tokens, Matrix queries, Pointer<const double> mean, Pointer<const double> log_weight,
                  Pointer<const bool> mask, double log_decay, Pointer<void> pooled, Pointer<double> new_mean,
                  Pointer<double> new_log_weight, Pointer<float> scores, Pointer<double> log_weights,
                  Pointer<float> unrounded, int threads);
void pool_backward(Tensor tokens, Matrix queries, Pointer<const bool> mask, Pointer<const float> scores,
                   Pointer<const double> log_weights, Pointer<const float> pooled, Tensor grad_pooled,
                   Pointer<const float> last_carried, Pointer<const float> last_baseline, Pointer<const double> mean,
                   Pointer<const double> log_weight, Pointer<const double> grad_log_weight, double log_decay,
                   Pointer<void> grad_tokens, Pointer<float> grad_queries, Pointer<float> first_carried,
                   Pointer<float> first_baseline, int threads);

void lookup(Matrix x, Matrix codes, Pointer<Index> indices, int threads);
void attention_forward(Matrix query, Matrix keys, Matrix values, Index heads, float scale, Matrix output,
                       Pointer<float> log_partition, Pointer<Index> indices, Pointer<void> weights, int threads);
void attention_backward(Matrix query, Matrix keys, Matrix values, Pointer<void> weights, Matrix grad_output,
                        Index heads, float scale, Matrix grad_query, Matrix grad_keys, Matrix grad_values, int threads);
void vq_forward(Matrix x, Matrix codes, Pointer<const bool> mask, double temperature, Pointer<Index> indices,
                Pointer<float> errors, Pointer<double> assignments, Matrix probabilities, Matrix residuals,
                int threads);
void vq_backward(Matrix x, Matrix codes, Pointer<const bool> mask, Pointer<const Index> indices, Matrix probabilities,
                 Pointer<const float> pull, Pointer<const float> commitment, Matrix grad_x, Matrix grad_codes,
                 int threads);

void indexed_forward(Matrix anchors, Matrix bank, Pointer<const float> temperature, Pointer<const float> others,
                     Pointer<const Index> candidates, Pointer<float> losses, Pointer<float> slopes, Matrix cosines,
                     Pointer<float> anchor_scales, Pointer<float> candidate_scales, int threads);
void indexed_backward(Matrix anchors, Matrix bank, Pointer<const Index> candidates, Pointer<const float> grad_cosines,
                      Matrix cosines, Pointer<const float> anchor_scales, Pointer<const float> candidate_scales,
                      Matrix grad_anchors, Matrix grad_bank, int threads);

void matmul(Matrix a, Matrix b, Matrix out, bool accumulate, int threads);
void row_scales(Matrix x, Pointer<float> scales, int threads);
void reduce_block(Matrix products, Pointer<const float> scales, Pointer<const float> column_scales,
                  Pointer<const Index> labels, Pointer<const Index> column_labels, Pointer<const float> temperature,
                  Index first_row, int exclude, Pointer<float> log_partition, Pointer<float> positive,
                  Pointer<Index> counts, int threads);
void weigh_block(Matrix products, Pointer<const float> scales, Pointer<const float> column_scales,
                 Pointer<const Index> labels, Pointer<const Index> column_labels, Pointer<const float> temperature,
                 Index first_row, int exclude, Pointer<const float> log_partition, Pointer<const Index> counts,
                 Pointer<const float> grad_log_partition, Pointer<const float> grad_positive, Matrix weights,
                 Pointer<float> tilts, int threads);
void project_rows(Matrix grad, Matrix x, Pointer<const float> scales, Matrix out, int threads);

void matvec(Pointer<void> x, Matrix weight, Matrix bias, Index groups, Matrix output, int threads);

}  // namespace LASAR_ISA

// clang-format off
#define LASAR_KERNELS(X)                                                              \
  X(pool_forward) X(pool_backward)                                                    \
  X(lookup) X(attention_forward) X(attention_backward) X(vq_forward) X(vq_backward)   \
  X(indexed_forward) X(indexed_backward)                                              \
  X(matmul) X(row_scales) X(reduce_block) X(weigh_block) X(project_rows) X(matvec)
// clang-format on

// One instruction set's build of every kernel.
struct Kernels {
#define X(name) decltype(&LASAR_ISA::name) name;
  LASAR_KERNELS(X)
#undef X
};

}  // namespace lasar
