// Ways to share work among torch's OpenMP threads.
#pragma once

#include <omp.h>

#include <atomic>
#include <exception>
#include <numeric>
#include <optional>
#include <vector>

#include "scratch.h"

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

// How many of `count` equal items to give a thread each. The rest would leave too many threads idle.
inline Index count_apart(Index count, int threads) {
  return 8 * count >= 7 * round_up(count, threads) ? count : count / threads * threads;
}

// Runs `task(i, team)`: as many items as `count_apart` says side by side, and the rest in turn, each with every thread.
template <class Task>
void parallel_teams(Index count, int threads, const Task& task) {
  const Index apart = count_apart(count, threads);
  for (const Span items : {Span{0, apart}, Span{apart, count - apart}}) {
    const bool together = items.start == apart;
    parallel_for(items.size, together ? 1 : threads, [&](Index i) { task(items.start + i, together ? threads : 1); });
  }
}

// The positions in `item_keys` in order of their key, by a stable counting sort. A negative key is left out.
class Groups {
 public:
  Groups(const Index* item_keys, Index count, Index keys) : starts_(keys + 2, 0), items_(count) {
    Index *starts = starts_, *items = items_;
    for (Index item = 0; item < count; ++item)
      if (item_keys[item] >= 0) ++starts[item_keys[item] + 2];
    std::partial_sum(starts, starts + keys + 2, starts);
    for (Index item = 0; item < count; ++item)
      if (item_keys[item] >= 0) items[starts[item_keys[item] + 1]++] = item;
  }

  Index size(Index key) const { return starts_[key + 1] - starts_[key]; }
  const Index* items(Index key) const { return items_ + starts_[key]; }

 private:
  Scratch<Index> starts_, items_;
};

}  // namespace lasar::LASAR_ISA
