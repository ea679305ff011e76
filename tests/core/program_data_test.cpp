#include <cmath>
#include <fstream>
#include <numeric>
#include <set>
#include <shardwright/files.hpp>
#include <shardwright/planner.hpp>
#include <shardwright/program.hpp>

#include "execute/executor.hpp"
#include "random_specs.hpp"
#include "support.hpp"

namespace shardwright::testing {
namespace {

const Registry& shipped() {
  static const Host host(shipped_plugins());
  return host.registry();
}

struct Traced {
  Model model;
  Program program;

  Traced(const std::string& family, const Mesh& mesh, TraceOptions options, const Choices& choices = {})
      : model(build_model(shipped(), read_json_file(SOURCE_FOLDER "/tests/data/" + family + "/config.json"), family)) {
    options.inputs = {{"input_ids", {4, 6}}};
    program = trace(shipped(), model, plan(shipped(), model, mesh, choices), options);
  }
};

/// With weights that depend on nothing but their names and indices.
std::vector<std::byte> logits_of(const Program& program, const Model& model) {
  const auto read = [](const Parameter& parameter, std::int64_t /*rank*/, const Region& region,
                       std::span<std::byte> out) {
    auto* values = reinterpret_cast<float*>(out.data());
    const auto start = static_cast<std::int64_t>(std::hash<std::string>()(parameter.name) % 1000);
    for (const std::int64_t i : flat_indices(parameter.shape(), region))
      *values++ = 0.2F * std::sin(static_cast<float>((start + i) * (i % 7 + 1)));
  };
  HostTensor ids{{4, 6}, DType::i64};
  std::iota(ids.as<std::int64_t>().begin(), ids.as<std::int64_t>().end(), 0);
  ProcessGroup alone;
  ThreadPool pool(1);
  Memory memory;
  Cluster cluster(program.mesh, alone, pool, memory);
  return Executor(cluster, shipped(), *model.root, read, false).run(program, {{"input_ids", ids}}).at("logits").bytes;
}

std::vector<double> prices_of(const Program& program) {
  std::vector<double> prices;
  for (const Instruction& one : program.instructions) {
    if (one.kind != Instruction::Kind::op) continue;
    const Cost cost = cost_on(shipped(), program, one, 0);
    prices.insert(prices.end(), {cost.flops, cost.elements});
  }
  for (const Communication& one : communications_of(shipped(), program))
    prices.push_back(static_cast<double>(one.elements) * one.fill);
  return prices;
}

Program through_json(const Program& program) {
  return program_from(shipped(), parse_json(to_data(program).json(), "the program"));
}

Instruction& first_named(Program& program, const std::string& name) {
  return *std::ranges::find(program.instructions, name, &Instruction::name);
}

Instruction& first_of(Program& program, Collective collective) {
  return *std::ranges::find(program.instructions, collective, &Instruction::collective);
}

}  // namespace

TEST_CASE("law: a program that has been through JSON is the same, and runs and prices the same") {
  std::set<Collective> seen;
  for (const Traced& traced :
       {Traced("llama", Mesh({{"pp", 2}, {"fsdp", 2}, {"tp", 3}}), {.sequence_parallel = true, .probes = true}),
        Traced("gpt2", Mesh({{"dp", 1}, {"cp", 2}, {"tp", 2}}), {.capacity = 9}),
        Traced("gpt_oss", Mesh({{"ep", 2}, {"tp", 2}}), {})}) {
    const Program read = through_json(traced.program);
    CHECK(read == traced.program);
    CHECK(logits_of(read, traced.model) == logits_of(traced.program, traced.model));
    CHECK(prices_of(read) == prices_of(traced.program));
    for (const Instruction& one : read.instructions) seen.insert(one.collective);
  }
  using enum Collective;
  CHECK(seen == std::set{slice, all_reduce, reduce_scatter, all_gather, all_to_all, send});
}

TEST_CASE("programs of uneven, repeated and two-dimensional cuts are read back") {
  for (const std::string family : {"llama", "gpt2", "gemma3_text", "glm4_moe"}) {
    for (const std::int64_t tp : {3, 4}) {
      const Traced traced(family, Mesh({{"cp", 2}, {"tp", tp}}), {.sequence_parallel = tp == 3, .capacity = 7});
      CHECK(through_json(traced.program) == traced.program);
    }
  }
  // Of two layers that both take x and give y, the second needs what no collective but a copy expresses.
  const Choices columns{.patterns = {{"linear", {.pattern = "tp2d", .mode = "col"}}}};
  const Traced grid("llama", Mesh({{"x", 2}, {"y", 2}}), {}, columns);
  CHECK(std::ranges::count(grid.program.instructions, Collective::copy, &Instruction::collective) > 0);
  CHECK(through_json(grid.program) == grid.program);
}

TEST_CASE("a program with an infinite constant is read back from a file") {
  const Program mask{
      .mesh = {},
      .values = {{{2}, DType::f32, Spec::replicated(1)}},
      .instructions = {
          {.kind = Instruction::Kind::constant, .outputs = {0}, .attributes = std::vector{0.1, -HUGE_VAL}}}};
  const TemporaryFolder folder;
  std::ofstream(folder / "program.json") << to_data(mask).json();
  CHECK(program_from(shipped(), read_json_file(folder / "program.json")) == mask);
}

TEST_CASE("a program that cannot run is refused") {
  const Traced traced("llama", Mesh({{"pp", 2}, {"tp", 2}}), {.capacity = 8});
  const auto damaged = [&](const std::function<void(Program&)>& damage) {
    Program program = traced.program;
    damage(program);
    return through_json(program);
  };
  const auto result_of = [](Program& p, const std::string& op) -> ValueType& {
    return p.values[first_named(p, op).outputs[0]];
  };
  using enum Collective;
  CHECK_REFUSED(damaged([](Program& p) { first_named(p, "matmul").name = "matmull"; }), "did you mean `matmul`");
  CHECK_REFUSED(damaged([](Program& p) { first_named(p, "matmul").inputs[0] = 1'000'000; }), "used before it is made");
  CHECK_REFUSED(damaged([](Program& p) { first_named(p, "matmul").outputs[0] = 0; }), "made twice");
  CHECK_REFUSED(damaged([](Program& p) { first_named(p, "matmul").inputs.pop_back(); }), "the program cannot run");
  CHECK_REFUSED(damaged([](Program& p) { p.outputs[0].second = p.values.size(); }), "the output logits");
  CHECK_REFUSED(damaged([](Program& p) { first_of(p, all_reduce).collective = all_gather; }),
                "is all_reduce over [tp], not all_gather over [tp]");
  CHECK_REFUSED(damaged([](Program& p) { first_of(p, all_reduce).axes = {"dp"}; }), "not all_reduce over [dp]");
  CHECK_REFUSED(damaged([](Program& p) { first_of(p, send).inputs.clear(); }), "wrong number of inputs");
  CHECK_REFUSED(damaged([&](Program& p) { result_of(p, "matmul").spec = Spec::replicated(3); }),
                "the rule of `matmul`");
  CHECK_REFUSED(damaged([&](Program& p) { result_of(p, "matmul").shape[1] = 5; }), "the rule of `matmul`");
  CHECK_REFUSED(damaged([&](Program& p) { result_of(p, "matmul").spec.dims.pop_back(); }), "does not fit the shape");
  CHECK_REFUSED(damaged([&](Program& p) { result_of(p, "matmul").stage = 2; }), "no stage 2");
  CHECK_REFUSED(damaged([&](Program& p) { result_of(p, "matmul").spec.partial = {"x"}; }), "no axis `x`");
  CHECK_REFUSED(damaged([](Program& p) { p.weights.erase("lm_head.weight"); }), "no weight `lm_head.weight`");
  CHECK_REFUSED(damaged([](Program& p) { ++p.weights.at("lm_head.weight").shape[0]; }), "is not the weight");
  CHECK_REFUSED(damaged([](Program& p) { p.states.clear(); }), "there is no state");
  CHECK_REFUSED(damaged([](Program& p) { ++p.states.begin()->second.type.shape[0]; }), "does not fit the state");

  const auto edited = [&](const std::string& before, const std::string& after) {
    std::string text = to_data(traced.program).json();
    return program_from(shipped(), parse_json(text.replace(text.find(before), before.size(), after), "the program"));
  };
  CHECK_REFUSED(edited(R"("version":1)", R"("version":2)"), "of version 2");
  CHECK_REFUSED(edited(R"("kind":"load")", R"("kind":"loads")"), "did you mean `load`");
  CHECK_REFUSED(edited(R"("collective":"send")", R"("collective":"broadcast")"), "no `broadcast`");
  CHECK_REFUSED(edited(R"("stage":1)", R"("stages":1)"), "stages");
  CHECK_REFUSED(edited(R"("dtype":"I64")", R"("dtype":"I65")"), "no dtype `I65`");
  CHECK_REFUSED(edited(R"("shape":[4,6])", R"("shape":[4,-6])"), "-6");
  CHECK_REFUSED(program_from(shipped(), Data::Table{}), "version");

  CHECK_REFUSED(logits_of(traced.program, Traced("gpt2", {}, {}).model), "which the model does not have");
  Program longer = traced.program;
  longer.values.front().shape[1] = 7;
  CHECK_REFUSED(logits_of(longer, traced.model), "takes I64 [4, 7], and is given I64 [4, 6]");
}

}  // namespace shardwright::testing
