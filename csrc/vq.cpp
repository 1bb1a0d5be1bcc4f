// The sums behind `vq_loss`. One product of a row block with the codes serves both the lookup and the soft assignments.
#include "centre.h"
#include "matmul.h"
#include "nearest.h"

namespace lasar::LASAR_ISA {
namespace {

float squared_error(const Matrix& x, Index row, const Matrix& codes, Index code) {
  return with_rows(x, row, codes, code, [size = x.columns](const auto* source, const auto* nearest) {
    return sum_over(size, [&](Floats sum, Index i, auto lanes) LASAR_LAMBDA {
      return SquaredDistance::add(load(source + i, lanes), load(nearest + i, lanes), sum);
    });
  });
}

// For each code, Σ (x − e) over the rows that chose it.
void sum_residuals(const Matrix& x, const Matrix& codes, const Index* indices, const Matrix& residuals, int threads) {
  constexpr Index kBatch = 16;  // Sums of batches lose fewer digits than one long sum.
  const Groups chosen(indices, x.rows, codes.rows);
  parallel_spans(codes.rows, 16 * x.columns * (1 + x.rows / codes.rows), threads, [&](Span span) {
    const Scratch<float> code(x.columns);
    for (Index k = span.start; k < span.end(); ++k) {
      float* total = residuals.row(k);
      zero_row(residuals, k);
      if (chosen.size(k) > 0) load_row(codes, k, code);
      for (Index first = 0; first < chosen.size(k); first += kBatch) {
        const Index count = std::min(kBatch, chosen.size(k) - first), *rows = chosen.items(k) + first;
        with_type(x.dtype, [&]<class T>() {
          for_vectors(x.columns, [&](Index i, auto lanes) LASAR_LAMBDA {
            const Floats own = load(code + i, lanes);
            Floats sum{};
            for (Index j = 0; j < count; ++j) sum += load(x.row<T>(rows[j]) + i, lanes) - own;
            store(total + i, load(total + i, lanes) + sum, lanes);
          });
        });
      }
    }
  });
}

// Stores W = p (pull − Σ p·pull / Σ p), adds it to `column_sums` and returns its sum, both as stored: what rounding
// leaves of them can then be taken out of the gradients. `likeliest` is the code whose p may be nearly 1.
template <class P, class W>
float weigh_codes(const P* probabilities, const float* pull, Index likeliest, W* weights, float* column_sums, Index K) {
  const float base = pull[likeliest];
  Floats mass{}, moment{}, total{};
  for_vectors(K, [&](Index k, auto lanes) LASAR_LAMBDA {
    const Floats p = load(probabilities + k, lanes);
    mass += p;
    moment = fma(p, load(pull + k, lanes) - base, moment);
  });
  const float mean = sum_of(moment) / sum_of(mass);
  for_vectors(K, [&](Index k, auto lanes) LASAR_LAMBDA {
    store(weights + k, load(probabilities + k, lanes) * (load(pull + k, lanes) - base - mean), lanes);
    const Floats stored = load(weights + k, lanes);
    store(column_sums + k, load(column_sums + k, lanes) + stored, lanes);
    total += stored;
  });
  return sum_of(total);
}

// Adds the rows of `parts` to `totals`, in order.
void add_parts(const Matrix& parts, double* totals) {
  for (Index part = 0; part < parts.rows; ++part) add_to_doubles(parts.row(part), totals, parts.columns);
}

}  // namespace

void vq_forward(Matrix x, Matrix codes, Pointer<const bool> mask, double temperature, Pointer<Index> indices,
                Pointer<float> errors, Pointer<double> assignments, Matrix probabilities, Matrix residuals,
                int threads) {
  const Index K = codes.rows;
  threads = threads_for((x.rows + 3) * K * (x.columns + 32), threads);
  const RowBlocks blocks(x.rows, codes, threads);
  const Centre centre(codes);
  const Centred centred_codes(codes, centre, nullptr, threads);
  const CodeExtents extents(centred_codes, threads);
  const Multiplier by_codes(centred_codes.transposed(), Centred::dtype_of(x, centre), blocks, threads);
  const float sharpness = std::min<double>(2 / temperature, std::numeric_limits<float>::max());

  const ScratchMatrix block_assignments(blocks.count(), K);
  const Scratch<double> block_errors(blocks.count());
  blocks.run([&](Index block, int team) {
    const Span span = blocks[block];
    const Centred rows(x.slice_rows(span), centre, nullptr, team);
    const ScratchMatrix products(span.size, K);
    by_codes.apply(rows, products, team, {x.slice_rows(blocks[block + 1]), probabilities.slice_rows(span)});
    NearestSearch(x.slice_rows(span), codes)
        .from_products(rows, products, extents, mask ? mask + span.start : nullptr, indices + span.start);

    double error = 0;
    zero_row(block_assignments, block);
    for (Index r = 0, row = span.start; r < span.size; ++r, ++row) {
      if (indices[row] < 0) {
        if (probabilities) zero_row(probabilities, row);
        continue;
      }
      float* scores = products.row(r);

      error += squared_error(x, row, codes, indices[row]);
      add_row(extents.half_squares.data(), -1, scores, K);
      const float inverse = 1 / exponentiate(scores, sharpness, scores, K).sum;
      add_row(scores, inverse, block_assignments.row(block), K);
      if (probabilities) store_row(scores, inverse, probabilities, row);
    }
    block_errors[block] = error;
  });

  errors[0] = errors[1] = std::accumulate(block_errors.data(), block_errors + blocks.count(), 0.0);
  std::fill_n(assignments.data, K, 0);
  add_parts(block_assignments, assignments);
  if (residuals) sum_residuals(x, codes, indices, residuals, threads);
}

void vq_backward(Matrix x, Matrix codes, Pointer<const bool> mask, Pointer<const Index> indices, Matrix probabilities,
                 Pointer<const float> pull, Pointer<const float> commitment, Matrix grad_x, Matrix grad_codes,
                 int threads) {
  const Index R = x.rows, K = codes.rows, D = x.columns;
  threads = threads_for((R + 3) * (pull ? K : 8) * D, threads);
  const Centre centre(codes);
  const Centred centred_codes(codes, centre, nullptr, threads);
  const DType weights_dtype = weight_dtype(Centred::dtype_of(x, centre));
  std::optional<Multiplier> by_codes;
  if (pull && grad_x) by_codes.emplace(centred_codes, weights_dtype, RowBlocks(R, codes, threads), threads);

  // dx = sums − total · (e_j − centre) + commitment · (x − e_j), where `total` would be 0 without rounding.
  const Scratch<float> zeros(D, 0);
  const auto finish_row = [&](Index row, const float* sums, float total) {
    if (indices[row] < 0) return zero_row(grad_x, row);
    const float *origin = centre.far() ? centre.point() : zeros, pull_home = *commitment;
    with_rows(x, row, codes, indices[row], [=]<class T>(const T* source, const auto* nearest) {
      T* target = grad_x.row<T>(row);
      for_vectors(D, [&](Index i, auto lanes) LASAR_LAMBDA {
        const Floats code = load(nearest + i, lanes);
        const Floats soft = fma(total, load(origin + i, lanes) - code, load(sums + i, lanes));
        store(target + i, fma(pull_home, load(source + i, lanes) - code, soft), lanes);
      });
    });
  };

  if (!pull) {
    for (Index k = 0; k < grad_codes.rows; ++k) zero_row(grad_codes, k);
    parallel_spans(grad_x.rows, 8 * D, threads, [&](Span span) {
      for (Index row = span.start; row < span.end(); ++row) finish_row(row, zeros, 0);
    });
    return;
  }

  const Waves waves = Waves::work_apart(R, codes, threads) ? Waves(R, codes, threads, 1) : Waves(R, codes, 1, threads);
  const PartialSums products(grad_codes, waves.parts);
  const Scratch<double> column_sums(waves.parts * K, 0);
  parallel_for(waves.parts, threads, [&](Index part) {
    const ScratchMatrix weights(waves.max_rows, K, weights_dtype);
    waves.for_each(part, [&](Span wave, bool first) {
      const RowBlocks blocks(wave.size, codes, waves.team);
      const ScratchMatrix block_sums(blocks.count(), K);
      blocks.run([&](Index block, int team) {
        const Span span = blocks[block], own{wave.start + span.start, span.size};
        const Scratch<float> totals(span.size);
        zero_row(block_sums, block);
        for (Index r = 0, w = span.start, row = own.start; r < span.size; ++r, ++w, ++row) {
          if (indices[row] < 0) zero_row(weights, w);
          else
            totals[r] = with_rows(probabilities, row, weights, w, [&](const auto* p, auto* target) {
              return weigh_codes(p, pull, indices[row], target, block_sums.row(block), K);
            });
        }
        if (!grad_x) return;
        const ScratchMatrix sums(span.size, D);
        by_codes->apply(weights.slice_rows(span), sums, team, {x.slice_rows(own), grad_x.slice_rows(own)});
        for (Index r = 0; r < span.size; ++r) finish_row(own.start + r, sums.row(r), totals[r]);
      });
      if (!grad_codes) return;
      add_parts(block_sums, column_sums + part * K);
      const Centred rows(x.slice_rows(wave), centre, mask ? mask + wave.start : nullptr, waves.team);
      matmul(weights.slice_rows({0, wave.size}).transposed(), rows, products[part], !first, waves.team);
    });
  });
  products.add_up(threads);
  for (Index part = 1; part < waves.parts; ++part) add_to_doubles(column_sums + part * K, column_sums, K);
  parallel_spans(grad_codes.rows, 8 * D, threads, [&](Span span) {
    with_type(centred_codes.dtype, [&]<class T>() {
      for (Index k = span.start; k < span.end(); ++k)
        add_row(centred_codes.row<T>(k), -column_sums[k], grad_codes.row(k), D);
    });
  });
}

}  // namespace lasar::LASAR_ISA
