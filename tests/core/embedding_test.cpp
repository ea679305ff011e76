// Using the library from another program: in C++, and through the C API.
#include <shardwright/shardwright.h>

#include <algorithm>
#include <atomic>
#include <shardwright/shards.hpp>
#include <thread>

#include "support.hpp"

namespace shardwright::testing {
namespace {

constexpr const char* llama = SOURCE_FOLDER "/tests/data/llama";

class Gain final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"size"}; }
  void declare(const Data& /*attributes*/, Declaration& holds) const override { holds.parameter("gain", {"size"}); }
};

/// The message of a C call's error, which is then destroyed; empty if it succeeded.
std::string outcome(sw_error* error) {
  std::string message = sw_error_message(error);
  sw_error_destroy(error);
  return message;
}

}  // namespace

TEST_CASE("a tree built in code, with a layer that no library holds, is planned") {
  Host host(shipped_plugins());
  host.registry().add_layer<Gain>("gain", {"gain"}).pattern("tp1d", "cut", {{"gain", cut("size")}});
  const auto root = std::make_shared<Module>();
  root->set("a", host.make_module("gain", {{"size", 5}}));
  root->set("b", host.make_module("attention", {{"hidden", 8}, {"heads", 4}, {"kv_heads", 2}}));
  const Plan plan = host.plan(root, {{"mesh", {{"tp", 4}}}});
  CHECK(plan.tensors[0].name == "a.gain");
  CHECK(plan.region(plan.tensors[0], 2) == Region{{{4, 5}}});
  CHECK(plan.tensors[2].name == "b.k.weight");
  CHECK(plan.region(plan.tensors[2], 2) == Region{{{2, 4}}, {{0, 8}}});
  CHECK(host.plan(root, {{"mesh", {{"fsdp", 2}}}}) == host.plan(root, {{"mesh", {{"fsdp", 2}}}}));
  CHECK_REFUSED(plan.region(plan.tensors[0], 4), "no rank 4");
  CHECK_REFUSED(host.make_module("gain", {{"sise", 5}}), "did you mean `size`?");
}

TEST_CASE("two hosts with different plugins work at once, from several threads") {
  HostOptions with_extras = shipped_plugins();
  with_extras.paths = {BUILD_FOLDER "/tests/extras.so"};
  const std::array<Host, 2> hosts{Host(shipped_plugins()), Host(with_extras)};
  const TemporaryFolder folder;
  std::array<std::string, 6> errors;
  std::atomic<int> verified = 0;
  {
    std::vector<std::jthread> threads;
    for (std::size_t t = 0; t < errors.size(); ++t) {
      threads.emplace_back([&, t] {
        Job job;
        job.set({{"model", llama},
                 {"mesh", {{"tp", 2 + t}}},
                 {"threads", 2},
                 {"seq", 4},
                 {"output", {{"path", folder / std::to_string(t)}, {"sync", false}}}});
        job.run(hosts[t % 2], "split");
        verified += job.run(hosts[t % 2], "verify").ok ? 1 : 0;
        job.set({{"patterns", {{"linear", "col_whole_bias"}}}});
        errors[t] = error_of([&] { job.run(hosts[t % 2], "plan"); });
      });
    }
  }
  CHECK(verified == 6);
  for (std::size_t t = 0; t < errors.size(); ++t) CHECK(errors[t].empty() == (t % 2 == 1));
}

TEST_CASE("the C API returns errors for null handles, wrong sizes and unknown names") {
  const Data settings{{"model", llama},
                      {"mesh", {{"tp", 2}, {"pp", 2}}},
                      {"plugins",
                       {{"paths", std::vector<std::string>{BUILD_FOLDER "/plugins", BUILD_FOLDER "/plugins/adapters",
                                                           BUILD_FOLDER "/plugins/huggingface",
                                                           BUILD_FOLDER "/plugins/families/llama.toml"}}}}};
  sw_job* job = nullptr;
  sw_host* host = nullptr;
  sw_shards* shards = nullptr;
  CHECK(outcome(sw_job_create(nullptr, "{", &job)).find("not valid JSON") != std::string::npos);
  CHECK(outcome(sw_job_create(nullptr, nullptr, nullptr)) == "`job` is null");
  REQUIRE(outcome(sw_job_create(nullptr, settings.json().c_str(), &job)).empty());
  REQUIRE(outcome(sw_host_create(job, &host)).empty());
  CHECK(outcome(sw_run(nullptr, job, "plan", nullptr, nullptr)) == "`host` is null");
  CHECK(outcome(sw_run(host, job, nullptr, nullptr, nullptr)) == "`command` is null");
  CHECK(outcome(sw_run(host, job, "plna", nullptr, nullptr)).find("did you mean `plan`?") != std::string::npos);
  CHECK(outcome(sw_shards_create(host, nullptr, &shards)) == "`job` is null");
  REQUIRE(outcome(sw_shards_create(host, job, &shards)).empty());
  sw_host_destroy(host);
  sw_job_destroy(job);

  std::array<char, 128> norm{};
  const auto load = [&](std::int64_t rank, const sw_buffer& buffer, sw_monitor* monitor = nullptr) {
    return outcome(sw_shards_load(shards, rank, &buffer, 1, monitor));
  };
  CHECK(load(3, {"model.norm.weight", norm.data(), 128}).empty());
  CHECK(std::ranges::count(norm, 0) < 64);
  CHECK(load(3, {"model.norm.weight", norm.data(), 127}).find("has 127 bytes, but BF16 [64] takes 128") !=
        std::string::npos);
  CHECK(load(3, {"model.norm.weigth", norm.data(), 128}).find("did you mean `model.norm.weight`?") !=
        std::string::npos);
  CHECK(load(0, {"model.norm.weight", norm.data(), 128}).find("is on stage 1") != std::string::npos);
  CHECK(load(4, {"model.norm.weight", norm.data(), 128}).find("no rank 4") != std::string::npos);
  CHECK(load(3, {"model.norm.weight", nullptr, 128}) == "`data` is null");
  CHECK(load(3, {nullptr, norm.data(), 128}) == "`name` is null");
  CHECK(outcome(sw_shards_load(nullptr, 0, nullptr, 0, nullptr)) == "`shards` is null");
  CHECK(outcome(sw_shards_cut(shards, 3, norm.data(), 128, nullptr)) == "`buffers` is null");

  sw_monitor* monitor = nullptr;
  REQUIRE(outcome(sw_monitor_create(nullptr, nullptr, nullptr, &monitor)).empty());
  sw_monitor_cancel(monitor);
  const sw_buffer buffer{"model.norm.weight", norm.data(), 128};
  sw_error* error = sw_shards_load(shards, 3, &buffer, 1, monitor);
  CHECK(sw_error_code(error) == SW_CANCELLED);
  sw_error_destroy(error);
  sw_monitor_destroy(monitor);
  sw_shards_destroy(shards);
  sw_shards_destroy(nullptr);
}

}  // namespace shardwright::testing
