#include <shardwright/job.hpp>

#include "support.hpp"

namespace shardwright::testing {

TEST_CASE("the host answers for the shipped layers' patterns") {
  const Host host(shipped_plugins());
  const Registry& registry = host.registry();
  CHECK(registry.patterns("linear").parameters() == std::vector<std::string>{"weight", "bias"});
  CHECK(registry.patterns("linear").placements("tp1d", "row") ==
        Placements{{"weight", cut("in")}, {"bias", replicated()}});
  CHECK(registry.patterns("embedding").default_mode("tp1d") == "row");
  CHECK(registry.patterns("attention").default_mode("tp1d") == "heads");
  CHECK(registry.patterns("norm").default_mode("tp1d") == "replicate");
  CHECK_REFUSED(registry.patterns("liner"), "did you mean `linear`?");
}

TEST_CASE("two hosts in one process do not meet") {
  HostOptions few = shipped_plugins();
  few.load = {"linear"};
  Host changed(shipped_plugins());
  changed.registry().patterns("linear").pattern("tp1d", "mine", {{"weight", replicated()}, {"bias", replicated()}});
  const Host small(few);
  CHECK(small.registry().names<Layer>() == std::vector<std::string>{"linear"});
  CHECK_FALSE(small.registry().patterns("linear").has("tp1d", "mine"));
}

TEST_CASE("a mode may leave out the parts that a shipped layer has gained since the first release") {
  Host host(shipped_plugins());
  Patterns& mixture = host.registry().patterns("moe");
  mixture.pattern("tp1d", "mine",
                  {{"experts", in_mode("whole")}, {"shared", replicated()}, {"shared_gate", replicated()}});
  CHECK(mixture.placements("tp1d", "mine").at("latent_up") == replicated());
  const Placement dealt = cut("experts", {"ep"});
  Patterns& stack = host.registry().patterns("stacked_experts");
  stack.pattern("tp1d", "mine", {{"gate_up", dealt}, {"gate_up_bias", dealt}, {"down", dealt}, {"down_bias", dealt}});
  CHECK(stack.placements("tp1d", "mine").at("up") == replicated());
  CHECK_REFUSED(stack.pattern("tp1d", "less", {{"gate_up", dealt}}), "omits the parameter `down`");
}

TEST_CASE("a job reports progress, and cancelling it at any point leaves nothing") {
  const Host host(shipped_plugins());
  const TemporaryFolder folder;
  Job job;
  job.set({{"model", SOURCE_FOLDER "/tests/data/llama"},
           {"mesh", {{"tp", 2}}},
           {"output", {{"path", folder / "out"}, {"sync", false}}}});
  for (int allowed = 0;; ++allowed) {
    int polls = 0;
    std::int64_t left = -1;
    const Callbacks callbacks{
        .progress = [&](const std::string&, std::int64_t done, std::int64_t total) { left = total - done; },
        .cancelled = [&] { return ++polls > allowed; }};
    try {
      job.run(host, "split", callbacks);
    } catch (const Cancelled&) {
      REQUIRE(std::filesystem::is_empty(folder / ""));
      continue;
    }
    CHECK(allowed > 30);
    CHECK(left == 0);
    break;
  }
}

}  // namespace shardwright::testing
