// Reading ahead, judged by a storage that keeps its own count.
#include "transfer/streaming.hpp"

#include <atomic>
#include <cstring>
#include <deque>
#include <numeric>

#include "base/buffer.hpp"
#include "support.hpp"
#include "transfer/file_order.hpp"
#include "transfer/stored_source.hpp"

namespace shardwright::testing {
namespace {

/// Every file is the 32-bit numbers 0, 1, 2 and so on.
void fill_with_numbers(const ByteRange& range) {
  std::vector<std::int32_t> numbers(range.out.size() / 4);
  std::iota(numbers.begin(), numbers.end(), static_cast<std::int32_t>(range.offset_bytes / 4));
  std::memcpy(range.out.data(), numbers.data(), range.out.size());
}

struct Traffic {
  std::atomic<std::int64_t> requests = 0;
  std::atomic<std::int64_t> bytes = 0;
  std::atomic<std::int64_t> unplanned = 0;
  std::atomic<std::int64_t> misaligned = 0;
  std::atomic<std::int64_t> in_flight_bytes = 0;
  std::atomic<std::int64_t> most_in_flight_bytes = 0;
  std::int64_t failing_request = -1;
};

class NumberFile final : public ReadableFile {
 public:
  explicit NumberFile(Traffic& traffic) : traffic_(traffic) {}
  std::int64_t size() const override { return std::int64_t{1} << 32; }
  void read_ranges(std::span<const ByteRange> ranges) const override {
    for (const ByteRange& range : ranges) fill_with_numbers(range);
    ++traffic_.unplanned;
  }

 private:
  Traffic& traffic_;
};

/// No byte arrives before it is waited for.
class LateQueue final : public ReadQueue {
 public:
  LateQueue(Traffic& traffic, ReadLimits limits) : traffic_(traffic), limits_(limits) {}
  ReadLimits limits() const override { return limits_; }

  void start(const ReadableFile& /*file*/, const ByteRange& range) override {
    const auto address = reinterpret_cast<std::intptr_t>(range.out.data());
    if (range.offset_bytes % limits_.alignment_bytes != 0 || address % limits_.alignment_bytes != 0)
      ++traffic_.misaligned;
    const std::int64_t now = traffic_.in_flight_bytes += std::ssize(range.out);
    traffic_.most_in_flight_bytes = std::max(now, traffic_.most_in_flight_bytes.load());
    ranges_.push_back(range);
  }

  void finish_oldest() override {
    if (traffic_.requests++ == traffic_.failing_request) throw Error("the line is down");
    fill_with_numbers(ranges_.front());
    traffic_.bytes += std::ssize(ranges_.front().out);
    traffic_.in_flight_bytes -= std::ssize(ranges_.front().out);
    ranges_.pop_front();
  }

 private:
  Traffic& traffic_;
  ReadLimits limits_;
  std::deque<ByteRange> ranges_;
};

class NumberVolume final : public Volume {
 public:
  NumberVolume(Traffic& traffic, ReadLimits limits) : traffic_(traffic), limits_(limits) {}
  FileStatus status(const std::filesystem::path& /*path*/) const override { return {}; }
  FileIdentity identity(const std::filesystem::path& /*file*/) const override { return {}; }
  std::vector<std::string> list(const std::filesystem::path& /*folder*/) const override { return {}; }
  std::unique_ptr<ReadableFile> open(const std::filesystem::path& /*file*/) const override {
    return std::make_unique<NumberFile>(traffic_);
  }
  std::unique_ptr<ReadQueue> read_queue(std::int64_t /*total_bytes*/) const override {
    return std::make_unique<LateQueue>(traffic_, limits_);
  }

 private:
  Traffic& traffic_;
  ReadLimits limits_;
};

/// A matrix whose element (r, c) is the file's number `first + r * row_step + c * column_step`.
struct NumberMatrix {
  Shape shape;
  std::int64_t first = 0;
  std::int64_t row_step = shape[1];
  std::int64_t column_step = 1;
};

/// Returns how many elements were wrong.
std::int64_t stream_matrices(const std::vector<NumberMatrix>& matrices, Traffic& traffic, ReadLimits limits,
                             std::size_t threads) {
  Checkpoint checkpoint;
  checkpoint.folder = Location("numbers", std::make_shared<NumberVolume>(traffic, limits), "/model");
  checkpoint.files.push_back({"file"});
  std::vector<Bands> bands;
  for (const NumberMatrix& matrix : matrices) {
    const Shape steps{matrix.row_step, matrix.column_step};
    const Piece piece{whole(matrix.shape), 0, 4 * matrix.first, steps == Shape{matrix.shape[1], 1} ? Shape() : steps};
    checkpoint.tensors.push_back({"matrix", DType::i32, matrix.shape, {piece}});
    bands.emplace_back(matrix.shape, DType::i32);
  }
  const auto open = std::make_shared<const OpenCheckpoint>(std::move(checkpoint));
  std::deque<StoredSource> sources;
  for (const StoredTensor& tensor : open->checkpoint.tensors) sources.emplace_back(open, tensor, ReadOptions{});
  std::atomic<std::int64_t> wrong = 0;
  const auto expect = [&](std::size_t t, const Region& band, ReadPlan& plan) { sources[t].expect(band, plan); };
  const auto visit = [&](std::size_t t, const Region& band, std::size_t /*thread*/) {
    std::vector<std::int32_t> values(count(band));
    sources[t].read(band, std::as_writable_bytes(std::span(values)));
    const NumberMatrix& matrix = matrices[t];
    const Range rows = band[0][0];
    const Range columns = band[1][0];
    const std::int32_t* value = values.data();
    for (std::int64_t r = rows.begin; r < rows.end; ++r) {
      for (std::int64_t c = columns.begin; c < columns.end; ++c) {
        if (*value++ != matrix.first + r * matrix.row_step + c * matrix.column_step) ++wrong;
      }
    }
  };
  const Callbacks none;
  Work work(threads, none);
  for_each_band(bands, {"reading", expect, visit}, work);
  return wrong;
}

std::vector<NumberMatrix> small_matrices(std::int64_t how_many, std::int64_t gap) {
  std::vector<NumberMatrix> matrices;
  for (std::int64_t m = 0; m < how_many; ++m) matrices.push_back({{10, 1000}, 7 + m * (10'000 + gap)});
  return matrices;
}

}  // namespace

TEST_CASE("neighbours are fetched in few requests, in a bounded window, and aligned") {
  for (const std::size_t threads : {1, 3}) {
    Traffic traffic;
    const ReadLimits limits{.request_bytes = 1 << 20, .ahead_bytes = 8 << 20, .alignment_bytes = 4096};
    CHECK(stream_matrices(small_matrices(1000, 30), traffic, limits, threads) == 0);
    CHECK(traffic.unplanned == 0);
    CHECK(traffic.misaligned == 0);
    CHECK(traffic.requests <= 80);
    CHECK(traffic.bytes <= 40'400'000);
    CHECK(traffic.most_in_flight_bytes > 2 << 20);
    CHECK(traffic.most_in_flight_bytes <= 16 << 20);
  }
}

TEST_CASE("what lies between wanted tensors is not fetched for the sake of fewer requests") {
  Traffic traffic;
  CHECK(stream_matrices(small_matrices(100, 30'000), traffic, {}, 2) == 0);
  CHECK(traffic.bytes <= 4'200'000);
}

TEST_CASE("a transposed tensor is fetched once for all its bands") {
  Traffic traffic;
  CHECK(stream_matrices({{{1500, 1000}, 3, 1, 1500}}, traffic, {.ahead_bytes = 1 << 20}, 2) == 0);
  CHECK(traffic.unplanned == 0);
  CHECK(traffic.bytes == 6'000'000);
}

TEST_CASE("a failed read stops all threads, also those that wait for room") {
  for (const std::int64_t request : {0, 1, 4}) {
    Traffic traffic{.failing_request = request};
    CHECK_REFUSED(stream_matrices(small_matrices(500, 0), traffic, {.ahead_bytes = 1 << 20}, 8), "the line is down");
  }
}

TEST_CASE("tensors are ordered so that every file fills from its start") {
  const auto order_of = [](const std::vector<std::vector<std::size_t>>& files, std::size_t tensors) {
    Checkpoint output;
    output.tensors.resize(tensors);
    for (const auto& file : files) {
      for (std::size_t at = 0; at < file.size(); ++at)
        output.tensors[file[at]].pieces.push_back({{}, output.files.size(), static_cast<std::int64_t>(at)});
      output.files.emplace_back();
    }
    return in_file_order(output);
  };
  using Order = std::vector<std::size_t>;
  CHECK(order_of({{2, 0}, {3, 1}}, 4) == Order{2, 0, 3, 1});
  // Each rank has its own expert between two tensors that all have.
  CHECK(order_of({{0, 1, 3}, {0, 2, 3}}, 4) == Order{0, 1, 2, 3});
  CHECK(order_of({{0, 1, 2}, {1, 0, 2}, {}}, 4) == Order{0, 1, 2, 3});
}

}  // namespace shardwright::testing
