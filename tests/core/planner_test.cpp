// Planning through the public interface alone.
#include <array>
#include <shardwright/planner.hpp>
#include <thread>

#include "support.hpp"

namespace {
using namespace shardwright;

Model small_llama(const Registry& registry) {
  return build_model(registry,
                     {{"model_type", "llama"},
                      {"architectures", Data::List(1, "LlamaForCausalLM")},
                      {"hidden_size", 16},
                      {"intermediate_size", 24},
                      {"num_attention_heads", 4},
                      {"num_hidden_layers", 2},
                      {"vocab_size", 8}},
                     "llama");
}

Shape shard_of(const Plan& cut, const std::string& name, std::int64_t rank) {
  const auto tensor = std::ranges::find(cut.tensors, name, &PlannedTensor::name);
  REQUIRE(tensor != cut.tensors.end());
  const auto region = cut.region(*tensor, rank);
  return region ? shape_of(*region) : Shape();
}

}  // namespace

TEST_CASE("one model has many plans, made at once, and none leaves a trace on the next") {
  const Host host(testing::shipped_plugins());
  const Registry& registry = host.registry();
  const Model model = small_llama(registry);
  const std::array<Data, 3> jobs{Data{{"mesh", {{"tp", 2}}}},
                                 Data{{"mesh", {{"tp", 4}, {"pp", 2}}}, {"patterns", {{"mlp", "hidden"}}}},
                                 Data{{"mesh", {{"fsdp", 2}}}}};
  const auto plan_for = [&](const Data& job) {
    return plan(registry, model, read_mesh(job), read_choices(registry, job));
  };
  std::array<Plan, 3> plans;
  {
    std::vector<std::jthread> threads;
    for (std::size_t i = 0; i < jobs.size(); ++i) threads.emplace_back([&, i] { plans.at(i) = plan_for(jobs.at(i)); });
  }
  const std::string down = "model.layers.1.mlp.down_proj.weight";
  CHECK(shard_of(plans[0], down, 0) == Shape{16, 12});
  CHECK(shard_of(plans[1], down, 0).empty());
  CHECK(shard_of(plans[1], down, 4) == Shape{4, 24});
  CHECK(shard_of(plans[2], down, 0) == Shape{8, 24});
  CHECK(plan_for(jobs[0]) == plans[0]);
  CHECK(tensors_of(model).size() == plans[0].tensors.size());
  CHECK(even_sizes(model, plans[0], "tp") == Shape{1, 2, 4});
}

TEST_CASE("a candidate's modes are planned, and a mesh that cannot cut them is told from a fault") {
  const Host host(testing::shipped_plugins());
  const Model model = small_llama(host.registry());
  const Mesh eight({{"tp", 8}});
  CHECK_THROWS_AS(plan(host.registry(), model, eight, {}), Infeasible);
  const Plan candidate = plan(host.registry(), model, eight, {}, {{"lm_head", {.mode = "row"}}});
  CHECK(shard_of(candidate, "lm_head.weight", 0) == Shape{8, 2});
  // Two blocks of 4 × 256 + 3 × 384 + 2 × 16, a table, a norm, and an eighth of the head.
  CHECK(bytes_per_rank(candidate) == Shape(8, std::int64_t{4} * (2 * 2208 + 128 + 16 + 16)));
}

TEST_CASE("planning does not name the parameters of a tree that was built in code") {
  const Host host(testing::shipped_plugins());
  const Model model{std::make_shared<Module>()};
  const auto layer = host.make_module("linear", {{"in", 2}, {"out", 6}});
  model.root->set("a", layer);
  model.root->set("b", layer);
  const Plan cut = plan(host.registry(), model, Mesh({{"tp", 2}}), {});
  CHECK(shard_of(cut, "a.weight", 1) == Shape{3, 2});
  CHECK(cut.ties == std::map<std::string, std::string>{{"b.weight", "a.weight"}});
  CHECK(layer->find_as<Parameter>("weight")->name.empty());
}
