// A C++ program of the first release. It prints what rank 1 of 2 holds of the final norm and of the table.
#include <iostream>
#include <shardwright/error.hpp>
#include <shardwright/recompute.hpp>
#include <shardwright/shards.hpp>

int main() try {
  using namespace shardwright;
  Job job;
  job.set({{"model", "llama"}, {"mesh", {{"tp", 2}}}, {"output", {{"path", "from_cpp"}}}});
  const Host host(job.host_options());
  std::int64_t done = 0;
  const Result result = job.run(
      host, "split",
      {.progress = [&](const std::string& /*task*/, std::int64_t bytes, std::int64_t /*total*/) { done = bytes; }});
  std::cout << result.ok << " " << result.data["ranks"].as_int() << " " << done << "\n";
  try {
    job.run(host, "check", {.cancelled = [] { return true; }});
  } catch (const Cancelled&) {
    std::cout << "cancelled\n";
  }

  const Shards shards(host, job);
  const std::string name = "model.embed_tokens.weight";
  const Region region = shards.region(name, 1);
  std::vector<float> values(count(region));
  shards.load(1, {{name, std::as_writable_bytes(std::span(values))}});
  std::cout << region[0][0].begin << " " << values.front() << " " << to_string(shards.plan().mesh) << "\n";

  const auto model = std::make_shared<Module>();
  model->set("fc", host.make_module("linear", {{"in", 4}, {"out", 10}}));
  const Plan plan = host.plan(model, {{"mesh", {{"tp", 3}}}});
  const RecomputeProfile profile{{{Recompute::none, {2, 2}}, {Recompute::full, {1, 3}}}};
  std::cout << count(*plan.region(plan.tensors[0], 2)) << " " << name_of(profile.most()) << "\n";
} catch (const std::exception& problem) {
  std::cerr << problem.what() << "\n";
  return 1;
}
