#include "scratch.h"

#include <new>
#include <vector>

namespace lasar {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr std::size_t kMaxBlocks = 96;
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kMaxBytes = 0;  // Reuse would hide overruns.
#else
constexpr std::size_t kMaxBytes = 16 << 20;
#endif

struct Kept {
  std::vector<MemoryBlock> blocks;  // The most recently used last.
  std::size_t bytes = 0;
};
thread_local Kept kept;

}  // namespace

void FreeBlock::operator()(void* data) const { operator delete(data, kAlignment); }

MemoryBlock take_block(std::size_t bytes) {
  if (bytes == 0) return {};
  auto& [blocks, total] = kept;
  for (auto block = blocks.rbegin(); block != blocks.rend(); ++block) {
    if (block->bytes < bytes || block->bytes > 2 * bytes) continue;
    MemoryBlock found = std::move(*block);
    blocks.erase(std::next(block).base());
    total -= found.bytes;
    return found;
  }
  return {std::unique_ptr<void, FreeBlock>(operator new(bytes, kAlignment)), bytes};
}

void return_block(MemoryBlock block) {
  if (!block.data || block.bytes > kMaxBytes) return;
  auto& [blocks, total] = kept;
  total += block.bytes;
  blocks.push_back(std::move(block));
  for (; total > kMaxBytes || blocks.size() > kMaxBlocks; blocks.erase(blocks.begin())) total -= blocks.front().bytes;
}

}  // namespace lasar
