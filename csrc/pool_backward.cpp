// The gradient of pooling in one pass over the tokens. For a wave of frames, the recurrence first runs backwards to
// give each frame its G and C. Then its tokens need nothing from other frames.
//
// The ds of frame t sum to E_t − E_{t−1}, with E_t = a_{t+1} (G_{t+1}·pooled_t − C_{t+1}). Rounding adds a little,
// which dq = Σ ds·x would multiply by any offset that the tokens share, so that excess times pooled_t is taken off dq.
// Between two calls, E is the gradient of the state's log weight.
#include "pool.h"

namespace lasar::LASAR_ISA {
namespace {

// Rounds two rows into one of `Bfloat16Pair`s, in whole vectors.
[[maybe_unused]] void pair_up(const float* low, const float* high, float* pairs, Index size) {
  for (Index i = 0; i < size; i += kLanes)
    write(pairs + i, widen(to_bfloat16(load(low + i))) | widen(to_bfloat16(load(high + i))) << 16);
}

// Only in float32 does the excess show above the rounding of the inputs.
template <class Token>
constexpr bool kRemovesExcess = std::is_same_v<Token, float>;

// One thread's work on pieces of frames, and its part of the queries' gradient.
template <class Token>
class PieceDifferentiator {
 public:
  PieceDifferentiator(const Episodes& episodes, const Matrix& queries, const float* scores, const double* log_weights,
                      Token* grad_tokens)
      : episodes_(episodes),
        queries_(queries),
        scores_(scores),
        log_weights_(log_weights),
        grad_tokens_(grad_tokens),
        chunk_(episodes.chunk_tokens()),
        factors_(2 * episodes.H, episodes.chunk_tokens()),
        recent_(episodes.H, episodes.D),
        pairs_(kPaired && grad_tokens ? episodes.H : 0, episodes.D),
        directions_(2 * episodes.H),
        slope_sums_(episodes.H, 0),
        total_(episodes.H * episodes.D, 0) {}

  // `carried` is the frame's G [H,D] and `baselines` its C [H].
  void run(Index f, Span tokens, const Matrix& carried, const float* baselines) {
    const Index H = episodes_.H, N = episodes_.N, D = episodes_.D;
    Token* grad_frame = grad_tokens_ ? grad_tokens_ + f * N * D : nullptr;
    for (Index h = 0; h < H && grad_frame; ++h) {
      if constexpr (kPaired) {
        pair_up(carried.row(h), queries_.row(h), pairs_.row(h), D);
        directions_[h] = pairs_.row<Bfloat16Pair>(h);
      } else {
        directions_[h] = carried.row(h), directions_[H + h] = queries_.row(h);
      }
    }
    for (Index n = tokens.start; n < tokens.end() && grad_frame && episodes_.mask; ++n)
      if (!episodes_.mask[f * N + n]) std::memset(grad_frame + n * D, 0, D * sizeof(Token));

    chunk_.for_each(episodes_, f, tokens, [&] {
      const Index count = chunk_.count;
      const Token* next = chunk_.end < N ? episodes_.frame(f).row<Token>(chunk_.end)
                                         : episodes_.frame(std::max<Index>(f - 1, 0)).row<Token>(0);
      // The first two products fetch the rows that the third will write, and the third fetches the next tokens.
      const Index steps = compare_steps(H, count, D) + combine_steps(H, count, D);
      Prefetcher ahead = chunk_.prefetcher(grad_frame ? grad_frame + chunk_.positions[0] * D : next, D, steps);
      const Matrix factors = factors_.slice_columns({0, count}), slopes = factors.slice_rows({H, H});

      compare_rows<Dot, float>(carried, chunk_.rows.data(), count, slopes, ahead);
      for (Index h = 0; h < H; ++h) weigh(f * H + h, baselines[h], factors.row(h), slopes.row(h));
      for (Index h = 0; h < H && kRemovesExcess<Token>; ++h)
        slope_sums_[h] += sum_over(count, [row = slopes.row(h)](Floats sum, Index j, auto lanes)
                                              LASAR_LAMBDA { return sum + load(row + j, lanes); });
      combine_rows(slopes, chunk_.rows.data(), D, Into(recent_, recent_chunks_ > 0), ahead);
      if (++recent_chunks_ == kChunksPerFlush) flush();
      if (!grad_frame) return;
      const auto finish = [=, positions = chunk_.positions.data()](Index j, Index d, Floats sum, auto lanes)
                              LASAR_LAMBDA { store(grad_frame + positions[j] * D + d, sum, lanes); };
      if constexpr (kPaired) {
        for (Index h = 0; h < H; ++h) pair_up(factors.row(h), slopes.row(h), factors.row(h), count);
      }
      const Matrix weights = factors.slice_rows({0, kPaired ? H : 2 * H}).transposed();
      ahead = chunk_.prefetcher(next, D, combine_steps(count, weights.columns, D));
      combine_rows(weights, directions_.data(), D, finish, ahead);
    });
  }

  // Follows `run`. `exact_sums` [H] is what the frame's ds sum to; its first piece answers for it.
  void remove_excess(const float* pooled, const float* exact_sums, bool first_piece) {
    const Index D = episodes_.D;
    for (Index h = 0; h < episodes_.H; ++h) {
      const float excess = slope_sums_[h] - (first_piece ? exact_sums[h] : 0);
      slope_sums_[h] = 0;
      for_vectors(D, [=, into = Into(recent_, recent_chunks_ > 0)](Index d, auto lanes)
                         LASAR_LAMBDA { into(h, d, -excess * load(pooled + h * D + d, lanes), lanes); });
    }
    if (++recent_chunks_ == kChunksPerFlush) flush();
  }

  const double* grad_queries() {
    flush();
    return total_;
  }

 private:
  // Only dx is formed in bfloat16. The other products cancel wherever the tokens share an offset.
  static constexpr bool kPaired = kHasBfloat16 && std::is_same_v<Token, Bfloat16>;
  static constexpr int kChunksPerFlush = 128;  // A longer float32 sum would lose digits.

  // Stores the weights w, and turns x·G into ds = w (x·G − C).
  void weigh(Index frame_head, float baseline, float* weights, float* slopes) const {
    const float* scores = scores_ + frame_head * episodes_.N;
    const Index count = chunk_.count, *positions = chunk_.positions;
    if (positions[count - 1] - positions[0] == count - 1) {
      scores += positions[0];
    } else {
      for (Index j = 0; j < count; ++j) weights[j] = scores[positions[j]];
      scores = weights;
    }
    // L in two parts, since one float32 holds too few of its digits. Where it is −inf, so is every score.
    const double log_weight = log_weights_[frame_head] == -kInfinity ? 0 : log_weights_[frame_head];
    const float high = log_weight, low = log_weight - high;
    for_vectors(count, [&](Index j, auto lanes) LASAR_LAMBDA {
      const Floats weight = exp(load(scores + j, lanes) - high - low);
      store(weights + j, weight);
      store(slopes + j, weight * (load(slopes + j) - baseline));
    });
  }

  void flush() {
    for (Index h = 0; h < episodes_.H && recent_chunks_ > 0; ++h)
      add_to_doubles(recent_.row(h), total_ + h * episodes_.D, episodes_.D);
    recent_chunks_ = 0;
  }

  const Episodes& episodes_;
  Matrix queries_;
  const float* scores_;
  const double* log_weights_;
  Token* grad_tokens_;

  Chunk<Token> chunk_;
  ScratchMatrix factors_, recent_;  // w above ds; the latest chunks' part of dq
  ScratchMatrix pairs_;             // G and the queries as `Bfloat16Pair`s
  Scratch<const std::conditional_t<kPaired, Bfloat16Pair, float>*> directions_;  // their rows, which the factors weigh
  Scratch<double> slope_sums_, total_;
  int recent_chunks_ = 0;
};

}  // namespace

void pool_backward(Tensor tokens, Matrix queries, Pointer<const bool> mask, Pointer<const float> scores,
                   Pointer<const double> log_weights, Pointer<const float> pooled, Tensor grad_pooled,
                   Pointer<const float> last_carried, Pointer<const float> last_baseline, Pointer<const double> mean,
                   Pointer<const double> log_weight, Pointer<const double> grad_log_weight, double log_decay,
                   Pointer<void> grad_tokens, Pointer<float> grad_queries, Pointer<float> first_carried,
                   Pointer<float> first_baseline, int threads) {
  const Episodes episodes(tokens, mask, queries.rows);
  const Index T = episodes.T, H = episodes.H, D = episodes.D;
  threads = threads_for(episodes.work(), threads);

  const ScratchMatrix float_queries = float_copy(queries);
  const Scratch<float> zeros(D, 0);

  const auto kept_by_next = [&](Index at) {
    return log_weights[at] == -kInfinity ? 0 : std::exp(log_weights[at] + log_decay - log_weights[at + H]);
  };

  // Takes head `h` of episode `b` back to frame `t`, which has row t mod `wave_frames` of each head.
  const auto recur = [&](Index b, Index t, Index h, const Matrix& carried, float* baselines, double& baseline) {
    const Index wave_frames = carried.rows / H, at = (b * T + t) * H + h, row = t % wave_frames * H + h;
    const float* later = carried.row((t + 1) % wave_frames * H + h);
    double kept = 1;
    if (t + 1 < T) {
      kept = kept_by_next(at);
    } else {
      later = last_carried ? last_carried + (b * H + h) * D : zeros;
      baseline = last_baseline ? last_baseline[b * H + h] : 0;
    }
    baseline = float(kept) * baseline + with_type(grad_pooled.dtype, [&]<class Grad>() {
                 const Grad* grad = static_cast<const Grad*>(grad_pooled.data) + at * D;
                 const float* own = pooled + at * D;
                 return sum_over(D, [&, target = carried.row(row), share = float(kept)](Floats sum, Index d, auto lanes)
                                        LASAR_LAMBDA {
                                          const Floats g = load(grad + d, lanes);
                                          store(target + d, fma(share, load(later + d, lanes), g));
                                          return fma(g, load(own + d, lanes), sum);
                                        });
               });
    baselines[row] = baseline;
  };

  // E_t − E_{t−1}, from frame `t`'s G and C. `outflow` brings E_t from the frame after, and takes E_{t−1} along.
  const auto exact_sum = [&](Index b, Index t, Index h, const float* carried, float baseline,
                             double& outflow) -> float {
    const Index at = (b * T + t) * H + h, state = b * H + h;
    if (t + 1 == T) outflow = grad_log_weight ? grad_log_weight[state] : 0;
    const double own = outflow;
    if (t > 0) {
      outflow = kept_by_next(at - H) * (dot(carried, pooled + (at - H) * D, D) - baseline);
    } else if (mean && log_weight[state] != -kInfinity) {  // In float64, as the earlier call will be given it.
      const double product = std::transform_reduce(carried, carried + D, mean + state * D, 0.0);
      outflow = std::exp(log_weight[state] + log_decay - log_weights[at]) * (product - baseline);
    } else {
      outflow = 0;
    }
    return own - outflow;
  };

  with_type(tokens.dtype, [&]<class Token>() {
    // Work is dealt out in advance, so that the queries' gradient is summed in the same order on every run.
    std::vector<std::optional<PieceDifferentiator<Token>>> workers(threads);
    const auto run_episodes = [&](Span own_episodes, Index first_worker, int team) {
      const Index wave_frames = episodes.wave_frames(team);
      const ScratchMatrix carried(wave_frames * H, D);
      const Scratch<float> baselines(wave_frames * H), exact_sums(wave_frames * H);
      constexpr Index kApart = kCacheLine / sizeof(double);
      const Scratch<double> running_baselines(H * kApart), outflows(H * kApart);
      for (Index b = own_episodes.end() - 1; b >= own_episodes.start; --b) {
        for (Index first = (T - 1) / wave_frames * wave_frames; first >= 0; first -= wave_frames) {
          const Span wave = span_at(first, wave_frames, T);
          parallel_spans(H, 16 * wave.size * (D + 64), team, [&](Span heads) {
            for (Index t = wave.end() - 1; t >= wave.start; --t)
              for (Index h = heads.start; h < heads.end(); ++h) {
                recur(b, t, h, carried, baselines, running_baselines[h * kApart]);
                if (const Index row = (t - first) * H + h; kRemovesExcess<Token>)
                  exact_sums[row] = exact_sum(b, t, h, carried.row(row), baselines[row], outflows[h * kApart]);
              }
          });
          const Index pieces = episodes.pieces_per_frame(wave.size, team);
          parallel_for(team, team, [&](Index member) {
            auto& worker = workers[first_worker + member];
            if (!worker)
              worker.emplace(episodes, float_queries, scores, log_weights, static_cast<Token*>(grad_tokens.data));
            const Span own = share(wave.size * pieces, member, team);
            for (Index slot = own.end() - 1; slot >= own.start; --slot) {
              const Index t = slot / pieces, f = b * T + first + t;
              worker->run(f, share(episodes.N, slot % pieces, pieces), carried.slice_rows({t * H, H}),
                          baselines + t * H);
              if (kRemovesExcess<Token>)
                worker->remove_excess(pooled + f * H * D, exact_sums + t * H, slot % pieces == 0);
            }
          });
        }
        for (Index h = 0; h < H && first_carried; ++h) {
          std::copy_n(carried.row(h), D, first_carried + (b * H + h) * D);
          first_baseline[b * H + h] = baselines[h];
        }
      }
    };
    const Index apart = count_apart(episodes.B, threads);
    if (apart > 0)
      parallel_for(threads, threads, [&](Index worker) { run_episodes(share(apart, worker, threads), worker, 1); });
    run_episodes({apart, episodes.B - apart}, 0, threads);

    const Scratch<double> total(H * D, 0);
    for (auto& worker : workers)
      if (worker) add_to_doubles(worker->grad_queries(), total, H * D);
    std::copy_n(total.data(), H * D, grad_queries.data);
  });
}

}  // namespace lasar::LASAR_ISA
