// Builds a model in code, with a layer of its own, and asks what each rank holds.
#include <iostream>
#include <shardwright/host.hpp>

using namespace shardwright;

struct Gain final : Layer {
  std::vector<std::string> attributes() const override { return {"size"}; }
  void declare(const Data& /*attributes*/, Declaration& holds) const override { holds.parameter("gain", {"size"}); }
};

int main() {
  Host host;
  host.registry().add_layer<Gain>("gain", {"gain"}).pattern("tp1d", "cut", {{"gain", cut("size")}});
  const auto model = std::make_shared<Module>();
  model->set("project", host.make_module("linear", {{"in", 4}, {"out", 10}}));
  model->set("scale", host.make_module("gain", {{"size", 10}}));
  const Plan plan = host.plan(model, {{"mesh", {{"tp", 3}}}});
  for (const PlannedTensor& tensor : plan.tensors) {
    const Range rows = plan.region(tensor, 2)->front().front();
    std::cout << "rank 2 holds " << tensor.name << "[" << rows.begin << ":" << rows.end << "]\n";
  }
}
