#include <cstring>
#include <fstream>
#include <numeric>
#include <random>
#include <shardwright/values.hpp>

#include "base/buffer.hpp"
#include "support.hpp"
#include "transfer/bands.hpp"
#include "transfer/stored_source.hpp"

namespace shardwright::testing {

TEST_CASE("a checksum does not depend on the order or the size of what it is fed, nor on repeats") {
  std::mt19937 random(1);
  std::string text(50'000, 0);
  for (char& c : text) c = static_cast<char>(random());
  Checksum checksum(std::ssize(text));
  while (!checksum.missing().empty()) {
    const auto begin = std::max<std::int64_t>(0, static_cast<std::int64_t>(random() % 55'000) - 5000);
    checksum.add(begin,
                 slice(bytes_in(text), begin,
                       std::min<std::int64_t>(static_cast<std::int64_t>(random() % 9000), std::ssize(text) - begin)));
  }
  CHECK(checksum.value() == checksum_of(text));
  std::swap_ranges(text.begin(), text.begin() + 4096, text.begin() + 4096);
  CHECK(checksum.value() != checksum_of(text));
}

TEST_CASE("a CRC-32 that is fed out of order is the standard one") {
  const std::string text = "123456789";
  Checksum checksum(9, ChecksumKind::crc32);
  for (const Range part : {Range{7, 9}, Range{2, 4}, Range{0, 8}})
    checksum.add(part.begin, slice(bytes_in(text), part.begin, part.size()));
  CHECK(checksum.is_complete());
  CHECK(checksum.value() == 0xCBF43926);
}

TEST_CASE("bands run through a tensor in order, whatever its shape") {
  for (const Shape& shape : {Shape{}, Shape{0, 5}, Shape{1000}, Shape{7, 9}, Shape{3, 100, 2}, Shape{2, 3, 50}}) {
    const Bands bands(shape, DType::f32, 64);
    std::int64_t reached = 0;
    for (std::int64_t b = 0; b < bands.size(); ++b) {
      const Runs runs(bands[b], whole(shape), bands[b]);
      CHECK(runs.is_single());
      CHECK(runs.from_span().begin == reached);
      CHECK(count(bands[b]) <= 16);
      reached += count(bands[b]);
    }
    CHECK(reached == count(shape));
  }
}

TEST_CASE("a cut of columns of any width is copied, and nothing beside it") {
  std::vector<std::uint8_t> from(500);
  std::iota(from.begin(), from.end(), 0);
  for (std::int64_t width = 1; width <= 90; ++width) {
    std::vector<std::uint8_t> to(500), expected(500);
    for (std::int64_t row = 1; row < 4; ++row) std::copy_n(&from[row * 100 + 7], width, &expected[row * 100 + 7]);
    copy_region({{{1, 4}}, {{7, 7 + width}}}, DType::u8, whole({5, 100}), std::as_bytes(std::span(from)),
                whole({5, 100}), std::as_writable_bytes(std::span(to)));
    CHECK(to == expected);
  }
}

TEST_CASE("coverage finds gaps and tells replicas from partial overlaps") {
  StoredTensor tensor{"t",
                      DType::f32,
                      {4, 6},
                      {{{{{0, 4}}, {{0, 2}}}}, {{{{0, 4}}, {{0, 4}}}}, {{{{0, 4}}, {{2, 4}}}}, {{{{0, 3}}, {{4, 6}}}}}};
  const Coverage coverage = coverage_of(tensor);
  CHECK(coverage.gap == Shape{3, 4});
  CHECK((coverage.roles[0].adds && !coverage.roles[0].repeats));
  CHECK((coverage.roles[1].adds && coverage.roles[1].repeats));
  CHECK((!coverage.roles[2].adds && coverage.roles[2].repeats));
}

TEST_CASE("a piece may be stored transposed, and larger than one read") {
  constexpr std::int64_t rows = 700;
  constexpr std::int64_t columns = 900;
  const TemporaryFolder folder;
  std::vector<std::int32_t> stored(rows * columns);
  std::iota(stored.begin(), stored.end(), 0);
  std::ofstream(folder / "data").write(reinterpret_cast<const char*>(stored.data()), rows * columns * 4);
  Checkpoint checkpoint;
  checkpoint.folder = folder / "";
  checkpoint.files = {{"data"}};
  checkpoint.tensors = {{"t", DType::i32, {rows, columns}, {{whole({rows, columns}), 0, 0, {1, rows}}}}};
  const auto open = std::make_shared<const OpenCheckpoint>(checkpoint);

  std::vector<std::int32_t> got(3 * columns);
  StoredSource(open, open->checkpoint.tensors[0], {})
      .read({{{5, 7}, {699, 700}}, {{0, columns}}}, std::as_writable_bytes(std::span(got)));
  std::vector<std::int32_t> expected;
  for (const int row : {5, 6, 699}) {
    for (int column = 0; column < columns; ++column) expected.push_back(column * 700 + row);
  }
  CHECK(got == expected);
}

// e2e/test_cast.py holds the vector code to numpy and torch.
TEST_CASE("the scalar and the vector conversions give the same bits and the same overflows") {
  std::vector<std::uint16_t> halves(65536);
  std::iota(halves.begin(), halves.end(), 0);
  std::vector<std::uint32_t> singles;
  for (const std::uint32_t high : halves) {
    for (const std::uint32_t low : {0x0U, 0xFFFU, 0x1000U, 0x1001U, 0x3000U, 0x7FFFU, 0x8000U, 0x8001U, 0xF000U})
      singles.push_back(high << 16U | low);
  }
  for (const DType from : {DType::f32, DType::bf16, DType::f16}) {
    for (const DType to : {DType::f32, DType::bf16, DType::f16}) {
      const auto in = from == DType::f32 ? std::as_bytes(std::span(singles)) : std::as_bytes(std::span(halves));
      std::vector<std::byte> vector(in.size() * bits_of(to) / bits_of(from));
      std::vector<std::byte> scalar(vector.size());
      // Vector instructions take sixteen elements or more.
      const std::size_t width = bits_of(from) / 8;
      const std::size_t new_width = bits_of(to) / 8;
      std::int64_t overflowed = 0;
      for (std::size_t i = 0; i < in.size() / width; ++i)
        overflowed +=
            convert(from, in.subspan(i * width, width), to, std::span(scalar).subspan(i * new_width, new_width));
      CHECK(convert(from, in, to, vector) == overflowed);
      CHECK(std::memcmp(vector.data(), scalar.data(), vector.size()) == 0);
    }
  }
}

TEST_CASE("one value that overflows is counted wherever it stands") {
  for (std::size_t at = 0; at < 40; ++at) {
    std::vector<float> values(40, 1.0F);
    values[at] = -70000.0F;
    std::vector<std::byte> halves(2 * values.size());
    CHECK(convert(DType::f32, std::as_bytes(std::span(values)), DType::f16, halves) == 1);
  }
}

}  // namespace shardwright::testing
