// Every byte of a native checkpoint is under some checksum.
#include <fstream>
#include <shardwright/job.hpp>

#include "../core/support.hpp"
#include "base/file.hpp"

namespace shardwright {
namespace {
namespace fs = std::filesystem;

/// A cut matrix, a bias that both ranks repeat, and a file beside them.
void write_model(const fs::path& folder) {
  const std::string header = R"({"fc.weight":{"dtype":"F32","shape":[4,6],"data_offsets":[0,96]},)"
                             R"("fc.bias":{"dtype":"F32","shape":[4],"data_offsets":[96,112]}})";
  fs::create_directory(folder);
  std::ofstream(folder / "model.safetensors")
      << static_cast<char>(header.size()) << std::string(7, '\0') << header << std::string(112, '\x3c');
  std::ofstream(folder / "tokenizer.json") << "{}";
}

bool passes(const Job& job, const Host& host, const std::string& command) {
  bool ok = false;
  testing::error_of([&] { ok = job.run(host, command).ok; });
  return ok;
}

TEST_CASE("any flipped byte of a native checkpoint is found by check and stops merge") {
  const testing::TemporaryFolder folder;
  const Host host({.load = {{"linear"}}, .shipped = testing::shipped_plugins().shipped});
  write_model(folder / "model");
  Job split;
  split.set({{"model", folder / "model"},
             {"mesh", {{"tp", 2}}},
             {"rule", Data::List(1, {{"match", "fc"}, {"kind", "linear"}, {"mode", "row"}})},
             {"output", {{"path", folder / "out"}}}});
  split.run(host, "split");
  Job job;
  job.set({{"model", folder / "out"}, {"threads", 1}, {"output", {{"path", folder / "merged"}, {"sync", false}}}});

  std::int64_t bytes = 0;
  for (const fs::path& path : list_folder(fs::path(folder / "out"))) {
    File file(path, File::Mode::create);
    const std::string sound = file.read_text(0, file.size());
    for (std::int64_t at = 0; at < std::ssize(sound); ++at, ++bytes) {
      for (const int mask : {1 << at % 8, 0xFF}) {
        file.write(at, bytes_in(std::string(1, static_cast<char>(sound[at] ^ mask))));
        const bool is_found = !passes(job, host, "check") && !passes(job, host, "merge");
        REQUIRE_MESSAGE(is_found, path.filename() << ", byte " << at << ", mask " << mask);
      }
      file.write(at, bytes_in(sound.substr(at, 1)));
    }
  }
  MESSAGE(bytes << " bytes");
  CHECK(bytes > 2 * 4096);
  CHECK(!fs::exists(folder / "merged"));
  CHECK(passes(job, host, "check"));
  CHECK(passes(job, host, "merge"));
}

}  // namespace
}  // namespace shardwright
