// `shardwright traffic MODEL --tp 2`: how many numbers each mesh axis carries in one forward pass.
#include <shardwright/command.hpp>
#include <shardwright/open_model.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/program.hpp>
#include <shardwright/text.hpp>

using namespace shardwright;

class Traffic final : public Command {
 public:
  Usage usage() const override {
    return {.summary = "Count the numbers that each mesh axis carries",
            .examples = {"traffic openai-community/gpt2 --tp 4 --tokens 512"},
            .takes = model_and_layout_keys(),
            .options = {{"traffic.tokens", "--tokens", OptionType::count, "N", "tokens in the pass (default: 16)"}}};
  }

  Result run(const Session& session) const override {
    const auto opened = session.open_model();
    const Model model = opened->model();
    const Plan plan = opened->plan_of(model);

    const std::int64_t tokens = session.settings()["traffic"].integer("tokens", 16);
    TraceOptions options;
    for (const ModelInput& input : model.inputs)
      options.inputs.push_back({input.name, input.shape_for(1, tokens), input.dtype});
    const Program program = trace(session.registry(), model, plan, options);

    std::map<std::string, std::int64_t> by_axis;
    for (const Communication& sent : communications_of(session.registry(), program))
      by_axis[join(program.instructions[sent.instruction].axes, "×")] += sent.elements;

    Result result{.data = {{"ranks", plan.mesh.ranks()}, {"elements", Data::Table(by_axis.begin(), by_axis.end())}},
                  .text = opened->label() + " on " + to_string(plan.mesh) + "\n"};
    for (const auto& [axis, elements] : by_axis) result.text += axis + " carries " + plural(elements, "number") + "\n";
    return result;
  }
};

SHARDWRIGHT_PLUGIN("traffic", registry) { registry.add<Traffic>("traffic"); }
