#include "transfer/read_plan.hpp"

#include <algorithm>
#include <cstring>
#include <shardwright/checked.hpp>
#include <utility>

namespace shardwright {
namespace {

/// What a band names beyond this, as of a tensor with hundreds of replicas, is read when it is needed.
constexpr std::int64_t max_plan_bytes = 160 << 20;
/// Holes may add this share to what is fetched.
constexpr std::int64_t wanted_per_wasted_byte = 32;

// Source::read() takes no plan, since a plugin's source must work without knowing of one.
thread_local const ReadPlan* plan_in_use = nullptr;

std::int64_t rounded_up(std::int64_t bytes, std::int64_t unit) { return ceil_divide(bytes, unit) * unit; }

}  // namespace

const FetchedFiles* ReadPlan::fetching_of(const SourceFiles& files) {
  if (fetching_ == nullptr) {
    if (std::ranges::count(surveyed_, &files) == 0) surveyed_.push_back(&files);
    return nullptr;
  }
  const auto found = fetching_->find(&files);
  return found == fetching_->end() ? nullptr : &found->second;
}

void ReadPlan::add(const SourceFiles& files, std::size_t file, Range bytes) {
  if (bytes.size() <= 0 || size_bytes_ + bytes.size() > max_plan_bytes) return;
  blocks_.push_back({&files, file, bytes});
  size_bytes_ += bytes.size();
}

void ReadPlan::join() {
  std::ranges::sort(blocks_, {}, &Block::place);
  std::int64_t spare_bytes = size_bytes_ / wanted_per_wasted_byte;
  std::vector<Block> joined;
  for (Block block : blocks_) {
    const ReadLimits& limits = fetching_->at(block.files).limits;
    block.bytes.begin -= block.bytes.begin % limits.alignment_bytes;
    Block* last = joined.empty() ? nullptr : &joined.back();
    if (last != nullptr && last->files == block.files && last->file == block.file) {
      const std::int64_t hole = block.bytes.begin - last->bytes.end;
      if (hole <= std::min(limits.hole_bytes, spare_bytes)) {
        spare_bytes -= std::max<std::int64_t>(hole, 0);
        last->bytes.end = std::max(last->bytes.end, block.bytes.end);
        continue;
      }
    }
    joined.push_back(block);
  }
  blocks_ = std::move(joined);
  size_bytes_ = 0;
  for (const Block& block : blocks_)
    size_bytes_ += rounded_up(block.bytes.size(), fetching_->at(block.files).limits.alignment_bytes);
}

const ReadPlan::Block* ReadPlan::holder(const SourceFiles* files, std::size_t file, Range bytes) const {
  const auto after = std::ranges::upper_bound(blocks_, std::tuple(files, file, bytes.begin), {}, &Block::place);
  if (after == blocks_.begin()) return nullptr;
  const Block& block = *std::prev(after);
  return block.files == files && block.file == file && block.bytes.end >= bytes.end ? &block : nullptr;
}

bool ReadPlan::covers(const ReadPlan& other) const {
  return !other.blocks_.empty() && std::ranges::all_of(other.blocks_, [&](const Block& block) {
    return holder(block.files, block.file, block.bytes) != nullptr;
  });
}

void ReadPlan::start(const ReadQueues& queues, IoBuffer& buffer) {
  // The strictest alignment comes first, so that every block starts at a multiple of its own.
  std::vector<std::pair<std::int64_t, const SourceFiles*>> order;
  for (const auto& [files, fetched] : *fetching_) order.emplace_back(-fetched.limits.alignment_bytes, files);
  std::ranges::sort(order);
  std::byte* memory = buffer.take(size_bytes_).data();
  for (const auto& one : order) {
    const SourceFiles* files = one.second;
    const ReadLimits& limits = fetching_->at(files).limits;
    for (Block& block : blocks_) {
      if (block.files != files) continue;
      const std::int64_t size = block.bytes.size();
      const std::int64_t step =
          rounded_up(ceil_divide(size, ceil_divide(size, limits.request_bytes)), limits.alignment_bytes);
      const auto file = files->open(block.file);
      block.memory = memory;
      for (std::int64_t at = 0; at < size; at += step, ++block.requests) {
        const auto bytes = static_cast<std::size_t>(std::min(step, size - at));
        queues.at(files)->start(*file, {block.bytes.begin + at, {memory + at, bytes}});
      }
      memory += rounded_up(size, limits.alignment_bytes);
    }
  }
}

void ReadPlan::wait(const ReadQueues& queues) const {
  for (const Block& block : blocks_) {
    for (std::int64_t r = 0; r < block.requests; ++r) queues.at(block.files)->finish_oldest();
  }
}

bool ReadPlan::fill(const SourceFiles& files, std::size_t file, const ByteRange& range) const {
  const Block* block = holder(&files, file, {range.offset_bytes, range.offset_bytes + std::ssize(range.out)});
  if (block == nullptr) return false;
  std::copy_n(block->memory + (range.offset_bytes - block->bytes.begin), range.out.size(), range.out.data());
  return true;
}

ReadPlan::Use::Use(const ReadPlan& plan) : outer_(std::exchange(plan_in_use, &plan)) {}
ReadPlan::Use::~Use() { plan_in_use = outer_; }
const ReadPlan* ReadPlan::in_use() { return plan_in_use; }

}  // namespace shardwright
