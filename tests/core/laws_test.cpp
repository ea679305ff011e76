// The laws of cutting, on random models and layouts. The runner fixes the seed through RC_PARAMS.
#include <fmt/format.h>
#include <rapidcheck.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <random>
#include <set>
#include <shardwright/job.hpp>

#include "base/file.hpp"
#include "checkpoint/safetensors.hpp"
#include "support.hpp"

namespace shardwright::testing {
namespace {

using Contents = std::map<std::string, std::string>;

std::int64_t pick(std::int64_t least, std::int64_t most) {
  return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
}

/// A Llama with odd sizes and random bytes.
struct RandomLlama {
  std::int64_t kv_heads = pick(1, 3);
  std::int64_t heads = kv_heads * pick(1, 3);
  std::int64_t layers = pick(1, 4);
  Contents tensors;

  /// Its values have any bits, unless they must be below 2, where no cast overflows.
  explicit RandomLlama(const std::string& folder, bool is_below_two = false) {
    const std::int64_t head_dim = pick(1, 5);
    const std::int64_t hidden = pick(1, 40);
    const std::int64_t width = pick(1, 70);
    const std::int64_t vocab = pick(1, 90);
    const bool tied = pick(0, 1) == 1;
    std::map<std::string, Shape> shapes{
        {"model.embed_tokens.weight", {vocab, hidden}}, {"model.norm.weight", {hidden}}, {"extra", {3}}};
    if (!tied) shapes["lm_head.weight"] = {vocab, hidden};
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      const auto linear = [&](const char* name, std::int64_t out, std::int64_t in) {
        shapes[fmt::format("model.layers.{}.{}.weight", layer, name)] = {out, in};
        shapes[fmt::format("model.layers.{}.{}.bias", layer, name)] = {out};
      };
      linear("self_attn.q_proj", heads * head_dim, hidden);
      for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"}) linear(name, kv_heads * head_dim, hidden);
      linear("self_attn.o_proj", hidden, heads * head_dim);
      for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) linear(name, width, hidden);
      linear("mlp.down_proj", hidden, width);
      for (const char* name : {"input", "post_attention"})
        shapes[fmt::format("model.layers.{}.{}_layernorm.weight", layer, name)] = {hidden};
    }
    std::mt19937 random(static_cast<unsigned>(pick(0, 1 << 30)));
    Data header;
    std::string data;
    for (const auto& [name, shape] : shapes) {
      const std::int64_t begin = std::ssize(data);
      for (std::int64_t i = 0; i < 4 * count(shape); ++i)
        data += static_cast<char>(random() & (is_below_two && i % 4 == 3 ? 0xBFU : 0xFFU));
      header.set(name, {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", Shape{begin, std::ssize(data)}}});
      tensors[name] = data.substr(begin);
    }
    const std::uint64_t length = header.json().size();
    std::filesystem::create_directory(folder);
    std::ofstream(folder + "/model.safetensors")
        << std::string_view(reinterpret_cast<const char*>(&length), sizeof length) << header.json() << data;
    std::ofstream(folder + "/config.json") << Data{
        {"model_type", "llama"},
        {"hidden_size", hidden},
        {"intermediate_size", width},
        {"vocab_size", vocab},
        {"num_hidden_layers", layers},
        {"num_attention_heads", heads},
        {"num_key_value_heads", kv_heads},
        {"head_dim", head_dim},
        {"tie_word_embeddings", tied},
        {"attention_bias", true},
        {"mlp_bias", true}}.json();
  }

  Data random_mesh() const {
    const std::int64_t pp = pick(1, layers);
    return {{"tp", pick(1, heads)}, {"pp", pp}, {"vpp", pick(1, layers / pp)}, {"fsdp", pick(1, 3)}};
  }
};

Data random_modes() {
  Data modes;
  for (const std::string kind : {"linear", "embedding", "attention", "mlp", "norm"}) {
    static const Host host(shipped_plugins());
    if (pick(0, 2) == 0) modes.set(kind, *rc::gen::elementOf(host.registry().patterns(kind).modes("tp1d")));
  }
  return modes;
}

void run(const std::string& command, const std::string& model, const std::string& output, const Data& settings = {}) {
  static const Host host(shipped_plugins());
  Job job;
  job.set(settings);
  job.set({{"model", model}, {"output", {{"path", output}, {"sync", false}}}});
  job.run(host, command);
}

Contents files_in(const std::string& folder) {
  Contents files;
  for (const auto& path : list_folder(std::filesystem::path(folder))) {
    const File file(path, File::Mode::read);
    files[path.filename()] = file.read_text(0, file.size());
  }
  return files;
}

Contents tensors_in(const std::string& path) {
  Contents tensors;
  const File file(path, File::Mode::read);
  for (const auto& entry : safetensors::read_header(path).entries)
    tensors[entry.name] = file.read_text(entry.offset_bytes, 4 * count(entry.shape));
  return tensors;
}

Cut random_cut(const std::vector<std::string>& axes, std::int64_t& size) {
  const std::int64_t rounds = pick(1, 3);
  std::vector<Dim> parts;
  const Dim leader = Dim::of_units(rounds * pick(1, 6), pick(1, 3), "heads");
  for (std::int64_t part = pick(1, 3); part > 0; --part) {
    const std::array choices{Dim{rounds * pick(1, 9)}, leader, Dim::following(leader, rounds * pick(1, 3), pick(1, 3))};
    parts.push_back(choices.at(pick(0, 2)));
  }
  const Dim dim = Dim::fused(parts, rounds);
  size = dim.size;
  return {axes, dim.grain};
}

}  // namespace

TEST_CASE("law: any chain of reshards merges to the source") {
  CHECK(rc::check([] {
    const TemporaryFolder folder;
    const RandomLlama llama(folder / "0");
    const std::int64_t steps = pick(1, 3);
    for (std::int64_t i = 0; i < steps; ++i) {
      run("reshard", folder / std::to_string(i), folder / std::to_string(i + 1),
          {{"mesh", llama.random_mesh()}, {"patterns", random_modes()}});
    }
    run("merge", folder / std::to_string(steps), folder / "whole");
    RC_ASSERT_FALSE((tensors_in(folder / "whole/model.safetensors") != llama.tensors));
  }));
}

TEST_CASE("law: shards cover every element, and overlap only where units follow others") {
  CHECK(rc::check([] {
    for (int i = 0; i < 20; ++i) {
      const Mesh mesh({{"a", pick(1, 4)}, {"b", pick(1, 3)}, {"fsdp", pick(1, 3)}});
      std::int64_t size = 0;
      const Cut cut = random_cut({"a", "b"}, size);
      std::vector<int> holders(size);
      for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
        for (const Range& range : ranges_of({cut, {{"fsdp"}}}, size, mesh, rank)) {
          for (std::int64_t index = range.begin; index < range.end; ++index) ++holders.at(index);
        }
      }
      RC_ASSERT(std::ranges::min(holders) >= 1);
      if (std::ranges::none_of(cut.grain.parts, &Part::leaders)) RC_ASSERT(std::ranges::max(holders) == 1);
    }
  }));
}

TEST_CASE("law: neither the thread count nor the source's layout changes a byte") {
  CHECK(rc::check([] {
    const TemporaryFolder folder;
    const RandomLlama llama(folder / "model");
    const Data mesh = llama.random_mesh();
    run("split", folder / "model", folder / "one", {{"mesh", mesh}, {"threads", 1}});
    run("split", folder / "model", folder / "other", {{"mesh", llama.random_mesh()}});
    run("reshard", folder / "other", folder / "many", {{"mesh", mesh}, {"threads", pick(2, 9)}});
    RC_ASSERT_FALSE((files_in(folder / "one") != files_in(folder / "many")));
  }));
}

TEST_CASE("law: a job file and the same flags give the same result") {
  CHECK(rc::check([] {
    const TemporaryFolder folder;
    const RandomLlama llama(folder / "model", true);
    const std::string dtype = *rc::gen::element<std::string>("f32", "bf16", "f16");
    std::string job = fmt::format(
        "model = 'model'\nsteps = ['split']\noutput = {{ path = 'file', dtype = '{}', sync = false }}\n[mesh]\n",
        dtype);
    std::string flags = "--no-sync --dtype " + dtype;
    const Data mesh = llama.random_mesh();
    for (const auto& [axis, size] : mesh.as_table()) {
      job += fmt::format("{} = {}\n", axis, size.as_int());
      flags += fmt::format(" --{} {}", axis, size.as_int());
    }
    std::ofstream(folder / "job.toml") << job;
    const std::string script =
        fmt::format("cd '{0}' && ('{1}' run job.toml && '{1}' split model {2} -o flags) >/dev/null 2>&1", folder / "",
                    BUILD_FOLDER "/shardwright", flags);
    RC_ASSERT(std::system(script.c_str()) == 0);
    RC_ASSERT_FALSE((files_in(folder / "file") != files_in(folder / "flags")));
  }));
}

}  // namespace shardwright::testing
