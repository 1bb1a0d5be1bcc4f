// Threads and temporary memory.
#pragma once

#include <omp.h>

#include <atomic>
#include <exception>
#include <memory>
#include <new>
#include <numeric>
#include <optional>
#include <vector>

#include "tensor.h"

namespace lasar::LASAR_ISA {

// All the threads or one, for `work` in multiply-adds. OpenMP destroys the threads that a smaller team leaves out.
inline int threads_for(Index work, int threads) { return work < 200'000 ? 1 : threads; }

// Runs `task(i)` for each i in [0, count). No result may depend on which thread takes which task.
template <class Task>
void parallel_for(Index count, int threads, const Task& task) {
  // An indirect call keeps one copy of each task's code.
  void (*volatile run)(const Task&, Index) = [](const Task& task, Index i) { task(i); };
  if (threads == 1 || count <= 1) {
    for (Index i = 0; i < count; ++i) run(task, i);
    return;
  }
  std::atomic<Index> taken = 0;
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    // A thread starts with the task of its own number, whose data the last call left in its cache.
    for (Index i = omp_get_thread_num(); i < count; i = omp_get_num_threads() + taken++) run(task, i);
  } catch (...) {
#pragma omp critical
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

// Runs `task(span)` over pieces of [0, count), where each item takes about `cost` multiply-adds.
template <class Task>
void parallel_spans(Index count, Index cost, int threads, const Task& task) {
  threads = threads_for(count * cost, threads);
  const Index parts = threads == 1 ? 1 : std::min(count, threads * std::clamp<Index>(count * cost >> 24, 1, 16));
  parallel_for(parts, threads, [&](Index part) { task(share(count, part, parts)); });
}

// Whether `count` equal items, each on one thread, keep all the threads busy.
inline bool spreads_evenly(Index count, int threads) { return 8 * count >= 7 * round_up(count, threads); }

// Runs `task(i, team)`: the items side by side where they spread evenly, or else in turn, each with every thread.
template <class Task>
void parallel_teams(Index count, int threads, const Task& task) {
  const bool apart = spreads_evenly(count, threads);
  parallel_for(count, apart ? threads : 1, [&](Index i) { task(i, apart ? 1 : threads); });
}

// Memory that a thread has used and keeps for its next call: faulting in fresh pages costs more than most kernels.
class BlockCache {
 public:
  struct Free {
    void operator()(void* data) const { operator delete(data, kAlignment); }
  };
  struct Block {
    std::unique_ptr<void, Free> data;
    std::size_t bytes = 0;
  };

  [[gnu::noinline]] static Block take(std::size_t bytes) {
    if (bytes == 0) return {};
    auto& [blocks, held] = local();
    for (auto block = blocks.rbegin(); block != blocks.rend(); ++block) {
      if (block->bytes < bytes || block->bytes > 2 * bytes) continue;
      Block found = std::move(*block);
      blocks.erase(std::next(block).base());
      held -= found.bytes;
      return found;
    }
    return {std::unique_ptr<void, Free>(operator new(bytes, kAlignment)), bytes};
  }

  [[gnu::noinline]] static void give(Block block) {
    if (!block.data || block.bytes > kMaxBytes) return;
    auto& [blocks, held] = local();
    held += block.bytes;
    blocks.push_back(std::move(block));
    for (; held > kMaxBytes || blocks.size() > kMaxBlocks; blocks.erase(blocks.begin())) held -= blocks.front().bytes;
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  static constexpr std::size_t kMaxBlocks = 96;
#ifdef __SANITIZE_ADDRESS__
  static constexpr std::size_t kMaxBytes = 0;  // Reuse would hide overruns.
#else
  static constexpr std::size_t kMaxBytes = 16 << 20;
#endif

  struct Held {
    std::vector<Block> blocks;  // The most recently used last.
    std::size_t bytes = 0;
  };
  static Held& local() {
    thread_local Held held;
    return held;
  }
};

// An uninitialized array, aligned to a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : block_(BlockCache::take(count * sizeof(T))) {}
  Scratch(Index count, T value) : Scratch(count) { std::fill_n(data(), count, value); }
  Scratch(Scratch&&) = default;
  ~Scratch() { BlockCache::give(std::move(block_)); }

  T* data() const { return static_cast<T*>(block_.data.get()); }
  operator T*() const { return data(); }

 private:
  BlockCache::Block block_;
};

// An uninitialized matrix. Its rows are an odd number of cache lines apart, so that they fall in different cache sets.
class ScratchMatrix : public Matrix {
 public:
  ScratchMatrix(Index rows, Index columns, DType dtype = DType::float32)
      : Matrix{nullptr, dtype, rows, columns, (ceil_div(columns * size_of(dtype), 64) | 1) * 64 / size_of(dtype)},
        memory_(rows * row_stride * size_of(dtype)) {
    data = memory_;
  }

 private:
  Scratch<char> memory_;
};

// The items of [0, count) in order of `key(item)`, by a stable counting sort. A negative key leaves an item out.
class Groups {
 public:
  template <class Key>
  Groups(Index count, Index keys, const Key& key) : starts_(keys + 2, 0), items_(count) {
    for (Index item = 0; item < count; ++item)
      if (const Index k = key(item); k >= 0) ++starts_[k + 2];
    std::partial_sum(starts_.data(), starts_ + keys + 2, starts_.data());
    for (Index item = 0; item < count; ++item)
      if (const Index k = key(item); k >= 0) items_[starts_[k + 1]++] = item;
  }

  Index size(Index key) const { return starts_[key + 1] - starts_[key]; }
  const Index* items(Index key) const { return items_ + starts_[key]; }

 private:
  Scratch<Index> starts_, items_;
};

}  // namespace lasar::LASAR_ISA
