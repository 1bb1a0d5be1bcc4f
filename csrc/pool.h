// What the two passes of pooling share: the walk over an episode's tokens.
#pragma once

#include "direct.h"
#include "kernels.h"

namespace lasar::LASAR_ISA {

// The tokens [B,T,N,D] and their mask. Frames are numbered across the batch, from 0 to B·T.
struct Episodes {
  Episodes(const Tensor& tokens, const bool* mask, Index heads)
      : tokens(tokens),
        mask(mask),
        B(tokens.size[0]),
        T(tokens.size[1]),
        N(tokens.size[2]),
        D(tokens.size[3]),
        H(heads) {}

  Matrix frame(Index f) const {
    const Index offset = f / T * tokens.stride[0] + f % T * tokens.stride[1];
    return {static_cast<char*>(tokens.data) + offset * size_of(tokens.dtype), tokens.dtype, N, D, tokens.stride[2]};
  }

  // The [H,D] matrix of frame `f` in a contiguous [B,T,H,D] tensor.
  Matrix heads_of(const void* data, DType dtype, Index f) const {
    return Matrix{const_cast<void*>(data), dtype, B * T * H, D, D}.slice_rows({f * H, H});
  }

  // A chunk is read from memory once and then from the second cache, which also has to hold the next one.
  Index chunk_tokens() const { return std::clamp<Index>((224 << 10) / (D * size_of(tokens.dtype)) / 8 * 8, 16, 256); }

  Index work() const { return B * T * (N + 8) * (D + 32) * (H + 4); }

  // A team takes this many frames between two steps of the recurrence: few enough that their sums stay in the cache.
  Index wave_frames(int team) const {
    return std::min(T, team == 1 ? 1 : team * std::clamp<Index>((64 << 10) / (H * D), 1, 64));
  }

  // Into how many pieces to cut each of `frames` frames, so that each of a team gets the same work.
  Index pieces_per_frame(Index frames, int team) const {
    return count_apart(frames, team) == frames ? 1
                                               : std::min<Index>(team / std::gcd<Index>(frames, team), ceil_div(N, 16));
  }

  Tensor tokens;
  const bool* mask;
  Index B, T, N, D, H;
};

// The kept tokens among some consecutive ones of a frame.
template <class Token>
struct Chunk {
  explicit Chunk(Index capacity) : rows(capacity), positions(capacity) {}

  // Calls `body()` for each chunk of `tokens` in frame `f` that keeps any, with this object describing it.
  template <class Body>
  void for_each(const Episodes& episodes, Index f, Span tokens, const Body& body) {
    const Matrix frame = episodes.frame(f);
    const bool* kept = episodes.mask ? episodes.mask + f * episodes.N : nullptr;
    const Index size = round_up(ceil_div(tokens.size, ceil_div(tokens.size, episodes.chunk_tokens())), 8);
    for (Index n = tokens.start; n < tokens.end();) {
      for (count = 0; n < tokens.end() && count < size; ++n) {
        rows[count] = frame.row<Token>(n), positions[count] = n;
        count += !kept || kept[n];
      }
      end = n;
      if (count > 0) body();
    }
  }

  // Fetches as many tokens as this chunk has, from `next` on, in `steps` steps.
  Prefetcher prefetcher(const Token* next, Index width, Index steps) const {
    return {next, count * width * Index{sizeof(Token)}, steps};
  }

  Scratch<const Token*> rows;
  Scratch<Index> positions;
  Index count = 0, end = 0;
};

}  // namespace lasar::LASAR_ISA
