#include "commands/plan_traffic.hpp"

#include <fmt/format.h>

#include <cmath>
#include <map>
#include <set>
#include <shardwright/gradients.hpp>
#include <shardwright/text.hpp>

#include "job/samples.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

using Rows = std::vector<std::vector<std::string>>;
using SumKind = Gradients::Sum::Kind;

constexpr std::int64_t planned_length = 1024;

std::string operand_text(const Data& why) {
  return fmt::format("operand {} ({})", why["operand"].as_int(), without_numbers(why.text("tensor")));
}

std::string share_text(const Data& why) {
  return fmt::format("{} gives each rank a share of the gradient of {}", why.text("op"), operand_text(why));
}

/// Such as "OP needs operand 0 (the result of OTHER) as [whole, whole], not [whole, tp]".
std::string why_text(const Data& collective) {
  const Data& why = collective["why"];
  const std::string op = why.text("op");
  const std::string operand = operand_text(why);
  if (why.flag("is_for_share")) return share_text(why);
  if (why.has("reverses")) {
    return fmt::format("it reverses the {} {}", why.text("reverses"),
                       why.flag("is_for_result") ? "after " + op : fmt::format("of {} before {}", operand, op));
  }
  if (collective.text("kind") == name_of(Collective::send)) return fmt::format("{} needs {} on its stage", op, operand);
  if (why.flag("is_for_result")) return fmt::format("{} makes {} from {}", op, why.text("from"), operand);
  return fmt::format("{} needs {} as {}, not {}", op, operand, why.text("to"), why.text("from"));
}

/// Rows that differ only in the numbers in their first cell become one, whose cell `times` counts them.
Rows folded_rows(Rows rows, std::size_t times) {
  Rows folded;
  std::vector<std::vector<std::string>> names;
  std::map<std::vector<std::string>, std::size_t> numbers;
  for (std::vector<std::string>& row : rows) {
    std::string name = row[0];
    row[0] = without_numbers(name);
    const auto [number, is_new] = numbers.emplace(row, folded.size());
    if (is_new) folded.push_back(std::move(row));
    names.resize(folded.size());
    names[number->second].push_back(std::move(name));
  }
  for (std::size_t r = 0; r < folded.size(); ++r) {
    folded[r][0] = fold_numbered(names[r]).front();
    folded[r].insert(folded[r].begin() + static_cast<std::ptrdiff_t>(times), std::to_string(names[r].size()));
  }
  return folded;
}

std::string collective_table(const Data::List& collectives) {
  const bool explains = collectives.front().has("why");
  std::int64_t total = 0;
  Rows rows;
  for (const Data& one : collectives) {
    rows.push_back({one.text("module"), one.text("kind"), join(one["axes"].as_texts(), " × "),
                    (one.flag("is_weight") ? "weight " : "") + bracketed(one["shape"].as_ints()),
                    human_bytes(one["bytes"].as_int())});
    if (explains) rows.back().push_back(why_text(one));
    total += one["bytes"].as_int();
  }
  rows = folded_rows(std::move(rows), 5);
  rows.insert(rows.begin(), {"module", "collective", "over", "tensor", "bytes", "times"});
  if (explains) rows.front().emplace_back("why");
  return aligned(rows) +
         fmt::format("{}, {} in all", plural(std::ssize(collectives), "collective"), human_bytes(total));
}

std::vector<std::string> sum_row(const Data& sum) {
  std::vector<std::string> holders;
  for (const Data& ranks : sum["holders"].as_list()) holders.push_back(number_ranges(ranks.as_ints()));
  std::string why = "it is replicated, beside values that are cut";
  if (sum.text("kind") == name_of(SumKind::repeated)) why = "some of its parts are repeated";
  if (sum.text("kind") == name_of(SumKind::tied)) why = "it is tied across stages";
  return {sum.text("weight"), join(sum["axes"].as_texts(), " × "), holders.empty() ? "all" : some_of(holders, 4),
          human_bytes(sum["bytes"].as_int()), sum.has("why") ? share_text(sum["why"]) : why};
}

std::string sum_table(const Data::List& sums, std::int64_t replicas) {
  Rows rows;
  std::map<std::string, std::int64_t> plain;
  for (const Data& sum : sums) {
    if (sum.text("kind") == name_of(SumKind::data_parallel)) {
      ++plain[join(sum["axes"].as_texts(), " × ")];
    } else {
      rows.push_back(sum_row(sum));
    }
  }
  std::string text;
  if (!rows.empty()) {
    rows = folded_rows(std::move(rows), 4);
    rows.insert(rows.begin(), {"gradient of", "summed over", "among", "bytes", "times", "why"});
    text = aligned(rows);
  }
  std::vector<std::string> counts;
  counts.reserve(plain.size());
  for (const auto& [axes, weights] : plain)
    counts.push_back(fmt::format("{} over {}", plural(weights, "weight"), axes));
  if (!counts.empty()) text += fmt::format("summed since the ranks have different tokens: {}\n", join(counts));
  if (text.empty()) text = "no weight's gradient needs a sum\n";
  if (replicas > 1) text += fmt::format("for the mean over replicas, every gradient is divided by {}\n", replicas);
  return text;
}

Data reason_data(const Reason& reason) {
  return {{"op", reason.op},
          {"module", reason.path},
          {"operand", reason.operand},
          {"tensor", reason.tensor},
          {"is_for_result", reason.is_for_result}};
}

/// What travels in a program, as `plan --json` has it.
class Traffic {
 public:
  Traffic(const Context& context, const Program& program, DType activations)
      : program_(program), activations_(activations), explains_(context.settings.flag("why")) {
    for (const Communication& one : communications_of(context.registry, program)) sent_.emplace(one.instruction, one);
  }

  Data::List forward() const {
    Data::List all;
    for (const auto& [number, sent] : sent_) {
      const Instruction& one = program_.instructions[number];
      const Gradients::Step step{.value = one.inputs[0],
                                 .path = one.path,
                                 .collective = one.collective,
                                 .axes = one.axes,
                                 .from = program_.values[one.inputs[0]].spec,
                                 .to = program_.values[one.outputs[0]].spec};
      all.push_back(entry(step, sent));
      if (explains_) all.back().set("why", why_data(step, reason_for(program_, number)));
    }
    return all;
  }

  Data::List backward(const Gradients& gradients) const {
    Data::List all;
    for (const Gradients::Step& step : gradients.collectives) {
      Communication sent = step.cause ? Communication{} : sent_.at(step.instruction);
      sent.elements = std::max(held(step.value, step.from), held(step.value, step.to));
      all.push_back(entry(step, sent));
      if (!explains_) continue;
      Data why =
          why_data(step, step.cause ? reason_for(program_, *step.cause) : reason_for(program_, step.instruction));
      why.set("is_for_share", step.cause.has_value());
      if (!step.cause) why.set("reverses", name_of(program_.instructions[step.instruction].collective));
      all.back().set("why", std::move(why));
    }
    return all;
  }

  Data::List sums(const Gradients& gradients) const {
    Data::List all;
    for (const Gradients::Sum& sum : gradients.sums) {
      all.push_back({{"weight", sum.weight},
                     {"kind", name_of(sum.kind)},
                     {"axes", sum.axes},
                     {"bytes", bytes_of(program_.weights.at(sum.weight).dtype, sum.elements)}});
      if (!sum.holders.empty()) all.back().set("holders", sum.holders);
      if (explains_ && sum.cause) all.back().set("why", reason_data(reason_for(program_, *sum.cause)));
    }
    return all;
  }

 private:
  std::int64_t held(std::size_t value, const Spec& spec) const {
    return count(region_of(spec, program_.values[value].shape, program_.mesh, 0));
  }

  Data entry(const Gradients::Step& step, const Communication& sent) const {
    const DType dtype = sent.weight.empty() ? activations_ : program_.weights.at(sent.weight).dtype;
    return {{"module", step.path},
            {"kind", name_of(step.collective)},
            {"axes", step.axes},
            {"shape", program_.values[step.value].shape},
            {"is_weight", !sent.weight.empty()},
            {"bytes", bytes_of(dtype, std::llround(static_cast<double>(sent.elements) * sent.fill))}};
  }

  static Data why_data(const Gradients::Step& step, const Reason& reason) {
    Data why = reason_data(reason);
    why.set("from", to_string(step.from));
    why.set("to", to_string(step.to));
    return why;
  }

  const Program& program_;
  DType activations_;
  bool explains_;
  /// By instruction.
  std::map<std::size_t, Communication> sent_;
};

/// Such as a tower for images, when the inputs are text.
void note_weights_not_run(const Context& context, const Model& model, const Program& program) {
  std::set<std::string_view> seen{""};
  for (const auto& [name, weight] : program.weights) {
    seen.insert(name);
    seen.insert(weight.members.begin(), weight.members.end());
  }
  std::vector<std::string> names;
  for_each_node<Parameter>(*model.root, [&](const Parameter& parameter) {
    if (seen.insert(parameter.name).second) names.push_back(parameter.name);
  });
  if (names.empty()) return;
  context.work.note(fmt::format("this pass does not run {}, so no sum is listed for {}",
                                plural(std::ssize(names), "tensor"), some_of(fold_numbered(names))));
}

void add_backward_pass(const Traffic& traffic, const Gradients& gradients, Result& result) {
  Data::List collectives = traffic.backward(gradients);
  Data::List sums = traffic.sums(gradients);
  if (!collectives.empty()) result.text += fmt::format("\n{}, for its backward pass\n", collective_table(collectives));
  result.text += "\n" + sum_table(sums, gradients.replicas);
  result.data.set("backward_collectives", std::move(collectives));
  result.data.set("gradient_sums", std::move(sums));
  result.data.set("replicas", gradients.replicas);
}

}  // namespace

void add_traffic(const Context& context, const Model& model, const Plan& plan, Result& result) {
  const bool trains = context.settings.flag("gradients");
  result.data.set("collectives", {});
  if (plan.family.empty() && trains) {
    throw Error("cannot derive the gradients",
                {.cause = "no family says what the model computes", .works = "--family NAME, or leave out --training"});
  }
  if (plan.family.empty()) return;
  const Mesh& mesh = plan.mesh;
  const TraceOptions options{
      .inputs =
          sample_shapes(model, context.settings, mesh.size("dp") * mesh.size("fsdp") * mesh.size("ep"), planned_length),
      .sequence_parallel = context.settings.flag("sequence_parallel")};
  try {
    const Program program = trace(context.registry, model, plan, options);
    const Traffic traffic(context, program, plan.tensors.front().dtype);
    Data::List collectives = traffic.forward();
    if (!collectives.empty())
      result.text += fmt::format("\n{}, for one forward pass on inputs of shape {}\n", collective_table(collectives),
                                 bracketed(options.inputs.front().shape));
    result.data.set("collectives", std::move(collectives));
    if (!trains) return;
    add_backward_pass(traffic, gradients_of(context.registry, model, program), result);
    note_weights_not_run(context, model, program);
  } catch (const Error& problem) {
    // An empty list would say that no gradient needs a sum.
    if (trains) throw;
    context.work.note(fmt::format("the collectives are not listed: {}", problem.what()));
  }
}

}  // namespace shardwright
