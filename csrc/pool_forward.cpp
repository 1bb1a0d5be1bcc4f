// Pooling in one pass over the tokens. Pieces of frames are summed independently, each with its own softmax, and a
// float64 recurrence then folds them into the state in order.
#include "pool.h"

namespace lasar::LASAR_ISA {
namespace {

// sums = keep · sums + weights · tokens, by the bfloat16 instruction, which takes two tokens at a time.
template <int Rows>
[[gnu::noinline]] void combine_pairs(const Matrix weights, const Bfloat16* const* tokens, const float* keep,
                                     const Matrix sums, Prefetcher& prefetcher) {
  using Halves = Vector<std::uint16_t, 2 * kLanes>;
  Prefetcher ahead = prefetcher;
  for_vectors<2 * kLanes>(sums.columns, [&](Index d, auto lanes) LASAR_LAMBDA {
    // Interleaving inside 128-bit lanes is cheapest. It permutes the columns, which the stores undo.
    Floats low[Rows] = {}, high[Rows] = {};
    for (Index j = 0; j < weights.columns; j += 2) {
      const Halves a = read<Halves>(tokens[j] + d, lanes), b = read<Halves>(tokens[j + 1] + d, lanes);
      const Words first =
          Words(shuffle<[](int i) { return i / 8 * 8 + i % 8 / 2 + i % 2 * 2 * kLanes; }, 2 * kLanes>(a, b));
      const Words second =
          Words(shuffle<[](int i) { return i / 8 * 8 + i % 8 / 2 + i % 2 * 2 * kLanes + 4; }, 2 * kLanes>(a, b));
      LASAR_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Words pair = splat<Words>(read<std::uint32_t>(weights.row<Bfloat16>(i) + j));
        low[i] = fma_pairs(pair, first, low[i]), high[i] = fma_pairs(pair, second, high[i]);
      }
      ahead.step();
    }
    LASAR_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const auto finish = [&](float* target, Floats sum)
                              LASAR_LAMBDA { store(target, keep[i] == 0 ? sum : fma(keep[i], load(target), sum)); };
      finish(sums.row(i) + d, shuffle<[](int c) { return c / 8 * 4 + c % 4 + c % 8 / 4 * kLanes; }>(low[i], high[i]));
      if (d + kLanes >= sums.columns) continue;
      finish(sums.row(i) + d + kLanes,
             shuffle<[](int c) { return c / 8 * 4 + c % 4 + c % 8 / 4 * kLanes + kLanes / 2; }>(low[i], high[i]));
    }
  });
  prefetcher = ahead;
}

// One thread's means to sum pieces of frames.
template <class Token>
class PieceSummer {
 public:
  // `queries` are bfloat16 only if the tokens are, and the CPU multiplies them.
  PieceSummer(const Episodes& episodes, const Matrix& queries, float* saved_scores)
      : episodes_(episodes),
        queries_(queries),
        saved_scores_(saved_scores),
        chunk_(episodes.chunk_tokens() + 1),
        scores_(episodes.H, episodes.chunk_tokens()),
        weights_(episodes.H, episodes.chunk_tokens(), kPaired ? DType::bfloat16 : DType::float32),
        keep_(episodes.H) {}

  // For each head, Σ exp(score − peak) in `softmaxes` and Σ exp(score − peak) · token in `sums`, which is left as it
  // was if no token is kept.
  void sum(Index f, Span tokens, Softmax* softmaxes, const Matrix& sums) {
    const Index H = episodes_.H, N = episodes_.N, D = episodes_.D;
    std::fill_n(softmaxes, H, Softmax{-kInfinity, 0});
    for (Index h = 0; h < H && saved_scores_ && episodes_.mask; ++h)
      std::fill_n(saved_scores_ + (f * H + h) * N + tokens.start, tokens.size, -kInfinity);

    chunk_.for_each(episodes_, f, tokens, [&] {
      const Index count = chunk_.count;
      const bool paired_scores = queries_.dtype == DType::bfloat16;
      const Token* next = chunk_.end < N
                              ? episodes_.frame(f).row<Token>(chunk_.end)
                              : episodes_.frame(std::min(f + 1, episodes_.B * episodes_.T - 1)).row<Token>(0);
      const Index steps =
          compare_steps(H, count, paired_scores ? D / 2 : D) + combine_steps(H, kPaired ? count / 2 : count, D);
      Prefetcher ahead = chunk_.prefetcher(next, D, steps);

      if (!paired_scores) compare_rows<Dot, float>(queries_, chunk_.rows.data(), count, scores_, ahead);
      else if constexpr (kPaired) compare_rows<Bfloat16Dot, Token>(queries_, chunk_.rows.data(), count, scores_, ahead);
      for (Index h = 0; h < H; ++h) weigh(h, softmaxes[h]);
      if (saved_scores_) save_scores(f);
      accumulate(sums, ahead);
    });
  }

 private:
  static constexpr bool kPaired = kHasBfloat16 && std::is_same_v<Token, Bfloat16>;
  using Weight = std::conditional_t<kPaired, Bfloat16, float>;

  // One step of the running softmax.
  void weigh(Index h, Softmax& softmax) {
    float* scores = scores_.row(h);
    Weight* weights = weights_.row<Weight>(h);
    const float peak = std::max(softmax.peak, max_in(scores, 1, chunk_.count)), base = peak == -kInfinity ? 0 : peak;
    Floats sum{};
    for_vectors(chunk_.count, [&](Index j, auto lanes) LASAR_LAMBDA {
      const Floats weight = only(lanes, exp(load(scores + j) - base));
      store(weights + j, weight);
      const Floats stored = load(weights + j);
      sum += stored;
      // The backward pass must see the weights that were used, or its sums no longer cancel an offset in the tokens.
      if (kPaired && saved_scores_)
        store(scores + j, load(scores + j) + (weight > 0 ? (stored - weight) / weight : Floats{}));
    });
    keep_[h] = softmax.sum == 0 ? 0 : exp(splat(softmax.peak - base))[0];
    softmax = {peak, keep_[h] * softmax.sum + sum_of(sum)};
  }

  void save_scores(Index f) const {
    const Index count = chunk_.count, *positions = chunk_.positions;
    for (Index h = 0; h < episodes_.H; ++h) {
      float* saved = saved_scores_ + (f * episodes_.H + h) * episodes_.N;
      if (positions[count - 1] - positions[0] == count - 1) scale_row(scores_.row(h), 1, saved + positions[0], count);
      else
        for (Index j = 0; j < count; ++j) saved[positions[j]] = scores_.row(h)[j];
    }
  }

  void accumulate(const Matrix& sums, Prefetcher& ahead) {
    const Matrix weights = weights_.slice_columns({0, chunk_.count});
    if constexpr (kPaired) {
      chunk_.rows[chunk_.count] = chunk_.rows[0];  // An odd token's partner, whose weight is 0.
      for_tiles<kCombineRows>(0, episodes_.H, [&]<int Rows>(Index h) {
        combine_pairs<Rows>(weights.slice_rows({h, Rows}), chunk_.rows, keep_ + h, sums.slice_rows({h, Rows}), ahead);
      });
    } else {
      const auto finish = [sums, keep = keep_.data()](Index h, Index d, Floats sum, auto) LASAR_LAMBDA {
        float* target = sums.row(h) + d;
        store(target, keep[h] == 0 ? sum : fma(keep[h], load(target), sum));
      };
      combine_rows(weights, chunk_.rows.data(), episodes_.D, finish, ahead);
    }
  }

  const Episodes& episodes_;
  Matrix queries_;
  float* saved_scores_;
  Chunk<Token> chunk_;
  ScratchMatrix scores_, weights_;
  Scratch<float> keep_;  // The factor by which a new peak shrinks each head's sums so far.
};

// The total weight of the past, as sum · exp(peak): adding to it then takes one exp and no log.
struct PastWeight {
  double peak, sum;

  struct Blend {
    double past, piece;
  };
  // Returns the factors of the old mean and of the piece's sums in the new mean.
  Blend add(Softmax piece) {
    if (piece.sum == 0) return {1, 0};
    const bool higher = piece.peak > peak;
    const double ratio = std::exp(higher ? peak - piece.peak : piece.peak - peak);
    const double past = higher ? sum * ratio : sum, fresh = higher ? 1 : ratio;
    if (higher) peak = piece.peak;
    sum = past + fresh * piece.sum;
    return {past / sum, fresh / sum};
  }
  double log() const { return peak + std::log(sum); }
};

// to = blend.past · from + blend.piece · sums, also stored in float32 in `mean`. `sums` is not read if its factor is 0.
void blend_mean(const double* from, PastWeight::Blend blend, const float* sums, double* to, float* mean, Index size) {
  if (blend.piece == 0) std::fill_n(mean, size, 0), sums = mean;
#pragma omp simd
  for (Index d = 0; d < size; ++d) mean[d] = to[d] = blend.past * from[d] + blend.piece * sums[d];
}

}  // namespace

void pool_forward(Tensor tokens, Matrix queries, Pointer<const double> mean, Pointer<const double> log_weight,
                  Pointer<const bool> mask, double log_decay, Pointer<void> pooled, Pointer<double> new_mean,
                  Pointer<double> new_log_weight, Pointer<float> scores, Pointer<double> log_weights,
                  Pointer<float> unrounded, int threads) {
  const Episodes episodes(tokens, mask, queries.rows);
  const Index T = episodes.T, H = episodes.H, D = episodes.D;
  threads = threads_for(episodes.work(), threads);
  const bool paired = kHasBfloat16 && tokens.dtype == DType::bfloat16 && queries.dtype == DType::bfloat16;
  const bool as_given = paired || queries.dtype == DType::float32;
  const ScratchMatrix converted = float_copy(queries.slice_rows({0, as_given ? 0 : H}));
  if (!as_given) queries = converted;
  const Scratch<double> nothing(mean ? 0 : D, 0);

  with_type(tokens.dtype, [&]<class Token>() {
    parallel_teams(episodes.B, threads, [&](Index b, int team) {
      const Index wave_frames = episodes.wave_frames(team), last_frames = (T - 1) % wave_frames + 1;
      const Index slots = std::max(wave_frames * episodes.pieces_per_frame(wave_frames, team),
                                   last_frames * episodes.pieces_per_frame(last_frames, team));
      const ScratchMatrix sums(slots * H, D);
      const Scratch<Softmax> softmaxes(slots * H);
      const Scratch<PastWeight> pasts(H);
      for (Index h = 0; h < H; ++h) pasts[h] = {log_weight ? log_weight[b * H + h] : -kInfinity, 1};
      std::vector<PieceSummer<Token>> summers;
      summers.reserve(team);
      for (int member = 0; member < team; ++member) summers.emplace_back(episodes, queries, scores);

      for (Index first = 0; first < T; first += wave_frames) {
        const Index frames = std::min(wave_frames, T - first), pieces = episodes.pieces_per_frame(frames, team);
        parallel_for(team, team, [&](Index member) {
          const Span own = share(frames * pieces, member, team);
          for (Index slot = own.start; slot < own.end(); ++slot) {
            const Span piece = share(episodes.N, slot % pieces, pieces);
            summers[member].sum(b * T + first + slot / pieces, piece, softmaxes + slot * H,
                                sums.slice_rows({slot * H, H}));
          }
        });
        parallel_spans(H, 16 * frames * pieces * (D + 64), team, [&](Span heads) {
          const Scratch<float> latest(D);
          const Scratch<PastWeight> own_pasts(heads.size);  // Neighbours in `pasts` share a cache line.
          std::copy_n(pasts + heads.start, heads.size, own_pasts.data());
          for (Index t = first; t < first + frames; ++t) {
            for (Index h = heads.start; h < heads.end(); ++h) {
              const Index at = (b * T + t) * H + h;
              PastWeight& past = own_pasts[h - heads.start];
              double* state = new_mean + (b * H + h) * D;
              const double* previous = t > 0 ? state : mean ? mean + (b * H + h) * D : nothing;
              Token* target = static_cast<Token*>(pooled.data) + at * D;
              float* wide = std::is_same_v<Token, float> ? reinterpret_cast<float*>(target)
                            : unrounded                  ? unrounded + at * D
                                                         : latest;
              past.peak += log_decay;
              for (Index piece = 0; piece < pieces; ++piece, previous = state) {
                const Index row = ((t - first) * pieces + piece) * H + h;
                blend_mean(previous, past.add(softmaxes[row]), sums.row(row), state, wide, D);
              }
              if constexpr (!std::is_same_v<Token, float>) scale_row(wide, 1, target, D);
              if (log_weights) log_weights[at] = past.log();
            }
          }
          std::copy_n(own_pasts.data(), heads.size, pasts + heads.start);
        });
      }
      for (Index h = 0; h < H; ++h) new_log_weight[b * H + h] = pasts[h].log();
    });
  });
}

}  // namespace lasar::LASAR_ISA
