#include <atomic>
#include <cmath>
#include <fstream>
#include <shardwright/text.hpp>
#include <shardwright/work.hpp>

#include "base/parse.hpp"
#include "support.hpp"

namespace shardwright::testing {

TEST_CASE("sizes are read as people type them") {
  CHECK(parse_bytes("5GB") == 5'000'000'000);
  CHECK(parse_bytes("1.5 GiB") == 1'610'612'736);
  CHECK(parse_bytes("200kb") == 200'000);
  CHECK(parse_bytes("64M") == 64'000'000);
  CHECK(parse_bytes(4096) == 4096);
  for (const char* bad : {"", "GB", "5 lightyears", "-1GB", "0", "1e30GB", "nan", "1,5GB"})
    CHECK_REFUSED(parse_bytes(bad), "is not a size");
}

TEST_CASE("rank ranges are read and written") {
  CHECK(parse_number_ranges("0-3, 7", 8) == std::vector<std::int64_t>{0, 1, 2, 3, 7});
  CHECK(parse_number_ranges(std::vector{5, 2}, 8) == std::vector<std::int64_t>{2, 5});
  CHECK(number_ranges({0, 1, 2, 5, 7, 8}) == "0-2, 5, 7-8");
  for (const char* bad : {"8", "3-1", "a", "1-", "-1", "1-2-3"})
    CHECK_REFUSED(parse_number_ranges(bad, 8), "within 0-7");
}

TEST_CASE("names sort by their numbers and fold") {
  CHECK(natural_less("layers.2.w", "layers.10.w"));
  CHECK_FALSE(natural_less("layers.10.w", "layers.2.w"));
  CHECK(fold_numbered({"h.0.a", "h.1.a", "h.3.a", "h.0.b"}) == std::vector<std::string>{"h.{0-1,3}.a", "h.0.b"});
}

TEST_CASE("JSON keeps order and Python's non-finite numbers, and refuses repeats and depth") {
  const TemporaryFolder folder;
  std::ofstream(folder / "a.json") << R"({"z": Infinity, "a": [-Infinity, 1e-05, 2.0], "s": "NaN \" Infinity"})";
  const Data data = read_json_file(folder / "a.json");
  CHECK(std::isinf(data["z"].as_real()));
  CHECK(data.json() == R"({"z":Infinity,"a":[-Infinity,1e-05,2.0],"s":"NaN \" Infinity"})");
  CHECK_REFUSED(data["a"].as_list()[2].as_int(), "a.json (a[2])");
  CHECK_REFUSED(parse_json(R"({"a": 1, "b": 2, "a": 3})", "x"), "appears twice");
  CHECK_REFUSED(parse_json(std::string(100'000, '['), "x"), "more than 64 levels");
  CHECK_REFUSED(parse_json("[18446744073709551615]", "x").as_ints(), "whole number");
}

TEST_CASE("parallel_for does each item once, and rethrows") {
  for (const std::size_t threads : {1, 3, 16}) {
    std::vector<std::atomic<int>> done(1000);
    parallel_for(done.size(), threads, [&](std::size_t item, std::size_t) { ++done[item]; });
    CHECK(std::ranges::all_of(done, [](const auto& times) { return times == 1; }));
    CHECK_REFUSED(parallel_for(100, threads,
                               [](std::size_t item, std::size_t) {
                                 if (item == 77) throw Error("item 77");
                               }),
                  "item 77");
  }
}

}  // namespace shardwright::testing
