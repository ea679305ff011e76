#include "targets.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <shardwright/error.hpp>
#include <shardwright/job.hpp>
#include <shardwright/op.hpp>
#include <sstream>

namespace shardwright::fuzz {
namespace {
namespace fs = std::filesystem;

constexpr const char* shipped = BUILD_FOLDER "/plugins";
constexpr const char* samples = SOURCE_FOLDER "/tests/data";

void write(const fs::path& path, const std::string& bytes) {
  fs::create_directories(fs::absolute(path).parent_path());
  std::ofstream(path) << bytes;
}

std::string read(const fs::path& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

/// An input that stands for several files has a zero byte between them.
std::vector<std::string> parts_of(const std::string& input) {
  std::vector<std::string> parts(1);
  for (const char byte : input) byte == 0 ? void(parts.emplace_back()) : parts.back().push_back(byte);
  return parts;
}

std::string little(std::uint64_t number, std::size_t width) { return {reinterpret_cast<const char*>(&number), width}; }

const Host& host() {
  static const Host all({.shipped = shipped});
  return all;
}

void run(const char* command, const Data& settings, const Host& with = host(), Job job = {}) {
  job.set(settings);
  job.set({{"threads", 1}, {"output", {{"path", "out"}, {"force", true}, {"sync", false}}}});
  try {
    job.run(with, command, {.cancelled = [polls = 0]() mutable { return ++polls > 100; }});
  } catch (const Cancelled&) {
    // Long work on sound input is no fault.
    return;
  }
}

void use_checkpoint(const std::string& model) {
  run("inspect", {{"model", model}});
  run("check", {{"model", model}});
  run("merge", {{"model", model}});
  run("split", {{"model", model}, {"mesh", {{"fsdp", 2}}}});
}

/// With its length before it, and as many zeros after it as its last offset asks for. Mutations seldom get those right.
std::string safetensors_with(const std::string& header) {
  std::size_t size = 0;
  for (std::size_t end = 0; (end = header.find("]}", end + 1)) != std::string::npos;)
    size =
        std::max<std::size_t>(size, std::strtoul(header.c_str() + (header.rfind(',', end) + 1), nullptr, 10) % 65536);
  return little(header.size(), 8) + header + std::string(size, '\0');
}

/// Anyone can forge a checksum, so what lies behind one must be as careful as the rest.
std::string sealed(std::string json) {
  const std::size_t key = json.find("\"checksum\":");
  const std::size_t at = key == std::string::npos ? key : json.find('"', key + 11);
  if (at == std::string::npos || at + 17 > json.size()) return json;
  json.replace(at + 1, 16, 16, '0');
  unsigned long long sum = 0;
  for (std::size_t block = 0; block * 4096 < json.size(); ++block)
    sum += XXH3_64bits_withSeed(&json[block * 4096], std::min<std::size_t>(4096, json.size() - block * 4096), block);
  std::array<char, 17> digits{};
  std::snprintf(digits.data(), digits.size(), "%016llx", sum);
  return json.replace(at + 1, 16, digits.data());
}

std::string zip_of(const std::vector<std::pair<std::string, std::string>>& records) {
  std::string body;
  std::string directory;
  for (const auto& [name, bytes] : records) {
    const std::string common = std::string(14, '\0') + little(bytes.size(), 4) + little(bytes.size(), 4) +
                               little(name.size(), 2) + little(0, 2);
    directory += "PK\1\2" + little(0, 2) + common + std::string(10, '\0') + little(body.size(), 4) + name;
    body += "PK\3\4" + common + name + bytes;
  }
  return body + directory + "PK\5\6" + little(0, 8) + little(directory.size(), 4) + little(body.size(), 4) +
         little(0, 2);
}

void safetensors(const std::string& input) {
  write("model.safetensors", input.starts_with('{') ? safetensors_with(input) : input);
  use_checkpoint("model.safetensors");
}

/// The manifest, then each rank's header.
void manifest(const std::string& input) {
  const std::vector<std::string> parts = parts_of(input);
  fs::remove_all("native");
  write("native/shardwright.json", sealed(parts[0]));
  for (std::size_t rank = 0; rank < 8 && rank + 1 < parts.size(); ++rank)
    write("native/rank-0000" + std::to_string(rank) + ".safetensors", safetensors_with(sealed(parts[rank + 1])));
  run("plan", {{"model", "native"}});
  use_checkpoint("native");
  run("reshard", {{"model", "native"}, {"mesh", {{"tp", 3}}}});
}

void zip(const std::string& input) {
  write("model.pt", input);
  use_checkpoint("model.pt");
}

void pickle(const std::string& input) {
  const std::string storage(256, '\0');
  zip(zip_of({{"x/data.pkl", input}, {"x/data/0", storage}, {"x/data/1", storage}, {"x/data/2", storage}}));
}

/// A byte that picks a pickle that a trainer wrote, then changes to it: each a place, in three bytes, and a value.
void trainers(const std::string& input) {
  static const std::vector<std::pair<std::string, std::string>> files{
      {"deepspeed/zero2", "global_step2/mp_rank_00_model_states.pt"},
      {"deepspeed/zero2", "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"},
      {"deepspeed/zero3", "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt"},
      {"deepspeed/zero3", "global_step2/zero_pp_rank_0_mp_rank_00_optim_states.pt"},
      {"megatron/mixtral/dist", "iter_0000007/.metadata"},
      {"megatron/mixtral/dist", "iter_0000007/common.pt"},
      {"megatron/llama/legacy", "iter_0000007/mp_rank_00_000/model_optim_rng.pt"},
      {"samples/dcp_nested", ".metadata"},
      {"sat/llama", "5/mp_rank_00_model_states.pt"},
      {"torch/meta2", "consolidated.01.pth"},
      {"torch/verl/global_step_3/actor", "optim_world_size_2_rank_0.pt"},
      {"torch/verl_grid", "model_world_size_4_rank_1.pt"}};
  const auto byte = [&](std::size_t at) { return std::size_t{static_cast<unsigned char>(input[at])}; };
  const auto& [model, file] = files[byte(0) % files.size()];
  const fs::path original = fs::path(samples) / "formats" / model;
  const fs::path copy = std::to_string(byte(0) % files.size());
  if (!fs::exists(copy)) fs::copy(original, copy, fs::copy_options::recursive);
  std::string bytes = read(original / file);
  const std::size_t end = std::min(bytes.find("PK\3\4", 1), bytes.size());
  // The pickle comes first in a zip's directory. With no CRC there, the changes get past the door.
  if (const std::size_t entry = bytes.find("PK\1\2"); entry != std::string::npos) bytes.replace(entry + 16, 4, 4, '\0');
  for (std::size_t at = 1; at + 3 < input.size(); at += 4)
    bytes[(byte(at) | byte(at + 1) << 8 | byte(at + 2) << 16) % end] = input[at + 3];
  write(copy / file, bytes);
  run("check", {{"model", copy.string()}});
}

/// A family file, then perhaps a config.
void family(const std::string& input) {
  if (!fs::exists("few")) {
    fs::create_directory("few");
    fs::create_symlink(fs::path(shipped) / "families/llama.toml", "few/llama.toml");
    for (const auto& entry : fs::directory_iterator(shipped)) {
      const fs::path name = entry.path().filename();
      if (name == "ops" || name == "huggingface" || name == "adapters" || name.extension() == ".so" ||
          name.native().ends_with(".conventions.toml"))
        fs::create_symlink(entry, "few" / name);
    }
  }
  const std::vector<std::string> parts = parts_of(input);
  write("fuzzed.toml", parts[0]);
  write("config.json", parts.size() > 1 ? parts[1] : "{}");
  const Host own({.paths = {"fuzzed.toml"}, .shipped = "few"});
  run("plan", {{"model", "config.json"}, {"family", "fuzzed"}, {"mesh", {{"tp", 2}}}}, own);
}

/// An op's one-line rule, then bytes that choose its operands' sizes and cuts.
void rule(const std::string& input) {
  struct Ruled final : Op {
    using Op::Op;
    void compute(const Kernel& /*kernel*/) const override {}
  };
  const std::size_t end = std::min(input.find('\n'), input.size());
  const Ruled op(input.substr(0, end));
  std::size_t used = end;
  const Pick pick = [&](std::int64_t least, std::int64_t most) {
    return least + (++used < input.size() ? static_cast<unsigned char>(input[used]) : 0) % (most - least + 1);
  };
  const Mesh mesh({{"a", 2}, {"b", 3}});
  const auto operand_of = [&](const Shape& shape) {
    Operand operand{shape, Spec::replicated(shape.size()), pick(0, 3) == 3};
    for (const Axis& axis : mesh.axes()) {
      const auto dim = static_cast<std::size_t>(pick(0, std::ssize(shape) + 1));
      if (dim < shape.size()) operand.spec.dims[dim].push_back({{axis.name}});
      if (dim > shape.size()) operand.spec.partial.push_back(axis.name);
    }
    return operand;
  };
  const Data none;
  std::vector<Shape> shapes = op.example(pick).inputs;
  if (pick(0, 7) == 7) shapes[pick(0, std::ssize(shapes) - 1)].resize(pick(0, 4), pick(0, 2));
  for (const Direction direction : {Direction::forward, Direction::reverse, Direction::gradient}) {
    Request request{direction, mesh, none, {}};
    std::ranges::transform(shapes, std::back_inserter(request.inputs), operand_of);
    for (const Signature::Tensor& output : op.signature(shapes, none).outputs)
      request.outputs.push_back(operand_of(output.shape));
    if (direction == Direction::gradient) request.outputs.resize(1);
    op.infer(request);
  }
}

/// A job file, with its patterns and rules. Only the settings that name no file are used.
void job(const std::string& input) {
  write("job.toml", input);
  Job whole;
  whole.load("job.toml");
  const Data all = whole.settings();
  Data settings{{"model", std::string(samples) + "/gpt2"}};
  for (const char* key :
       {"family", "mesh", "patterns", "rule", "mutator", "rename", "sequence_parallel", "batch", "seq"})
    settings.set(key, all[key]);
  settings.set("pipeline", {{"layers", all["pipeline"]["layers"]}});
  std::int64_t ranks = 1;
  for (const auto& axis : all["mesh"].as_table())
    ranks = std::min<std::int64_t>(ranks * std::min<std::int64_t>(axis.second.as_int(), 999), 999);
  if (ranks <= 64) run("plan", settings);
}

void layers(const std::string& input) {
  write("layers.json", input);
  run("balance", {{"balance", {{"layers", "layers.json"}, {"micro_batches", 2}}}, {"mesh", {{"pp", 2}, {"vpp", 1}}}});
}

/// `load` names nothing, so the tag is read and no code runs.
void plugin_tag(const std::string& input) {
  write("plugins/fuzzed.so", input);
  try {
    const Host own({.load = std::vector<std::string>{}, .shipped = "plugins"});
  } catch (const Error& problem) {
    // A stored plugin is always of other headers. To learn that, its tag was read.
    if (std::string_view(problem.what()).find("other headers") == std::string_view::npos) throw;
  }
}

}  // namespace

const std::map<std::string, Target>& targets() {
  static const std::map<std::string, Target> all{
      {"safetensors", safetensors}, {"manifest", manifest},    {"pickle", pickle}, {"zip", zip},
      {"trainers", trainers},       {"family", family},        {"rule", rule},     {"job", job},
      {"layers", layers},           {"plugin_tag", plugin_tag}};
  return all;
}

}  // namespace shardwright::fuzz
