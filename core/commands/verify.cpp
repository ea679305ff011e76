// verify: the ranks against the whole model, module by module, or against a reference's outputs.
#include <fmt/format.h>

#include <shardwright/checked.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "base/parse.hpp"
#include "checkpoint/safetensors.hpp"
#include "checkpoint/side_files.hpp"
#include "commands/check/values.hpp"
#include "commands/commands.hpp"
#include "commands/verify_report.hpp"
#include "execute/comparison.hpp"
#include "execute/decoding.hpp"
#include "job/arranging.hpp"
#include "job/runnable.hpp"
#include "job/samples.hpp"
#include "job/stand_ins.hpp"
#include "job/weights.hpp"
#include "model/tree.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

constexpr std::int64_t usual_batch = 2;
constexpr std::int64_t verified_length = 32;

/// A model, ready to run on its own mesh.
struct Runner {
  Runner(const Context& context, const Input& input, const Model& model, const Plan& plan, const TraceOptions& options,
         ProcessGroup& processes, ThreadPool& pool, Memory& memory, bool looks_for_nan)
      : weights(input, plan, context.work, looks_for_nan),
        program(trace(context.registry, model, plan, options)),
        cluster(plan.mesh, processes, pool, memory),
        executor(cluster, context.registry, *model.root, weights.reader(), false) {
    require_runnable(context, model, program, context.settings.has("expect"));
  }

  Weights weights;
  Program program;
  Cluster cluster;
  Executor executor;
};

/// The shards' dtypes, also under the names of a quantised model whose weights were regrouped once they were plain.
std::map<std::string, DType> dtypes_for(const Context& context, const Input& source, const Model& whole,
                                        const Input& input, const Plan& sharded) {
  std::map<std::string, DType> dtypes;
  for (const PlannedTensor& tensor : sharded.tensors) dtypes[tensor.name] = tensor.dtype;
  if (packed_tensor_in(context.registry, source.state()).empty() ||
      !packed_tensor_in(context.registry, input.state()).empty())
    return dtypes;
  StateDict pattern;
  for_each_node<Parameter>(*whole.root, [&](const Parameter& parameter) {
    if (!parameter.encoded || !parameter.encoded->is_for_activations)
      pattern.tensors.push_back({parameter.name, DType::f32, parameter.shape()});
  });
  StateDict ours = input.state();
  std::erase_if(ours.tensors, [](const StateDict::Tensor& tensor) { return tensor.is_training_state; });
  arrange_like(context, ours, pattern);
  for (const StateDict::Tensor& tensor : ours.tensors) dtypes.emplace(tensor.name, tensor.dtype);
  return dtypes;
}

/// Rounds the whole model's weights as the shards' were, so that a cast needs no looser tolerance. A few tokens may not
/// show what rounding a `precise` one does, so that is a problem in itself.
std::int64_t round_alike(Model& whole, const std::map<std::string, DType>& dtypes, const std::set<std::string>& precise,
                         std::vector<std::string>& problems) {
  std::int64_t rounded = 0;
  for_each_node<Parameter>(*whole.root, [&](Parameter& parameter) {
    const auto theirs = dtypes.find(parameter.name);
    if (theirs == dtypes.end() || theirs->second == parameter.dtype || theirs->second == DType::f32) return;
    if (!is_convertible(theirs->second) || !is_convertible(parameter.dtype)) return;
    if (precise.contains(parameter.name)) {
      problems.push_back(fmt::format("{}: it is rounded to {}, and must keep its precision", parameter.name,
                                     lower(name_of(theirs->second))));
      return;
    }
    parameter = *cast(parameter, theirs->second);
    parameter.encoded = nullptr;
    ++rounded;
  });
  return rounded;
}

/// A reference that was saved in fewer bits is only that exact.
double rounding_of(const std::string& path, const std::string& tensor) {
  for (const safetensors::Entry& entry : safetensors::read_header(path).entries) {
    if (entry.name == tensor && bits_of(entry.dtype) == 16) return entry.dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
  }
  return 0;
}

class Verification {
 public:
  explicit Verification(const Context& context)
      : context_(context),
        settings_(context.settings),
        input_(context, "model", {.throw_on_damage = false}),
        model_(input_.prepared(Joining::attach)),
        plan_(input_.plan_of(model_)),
        pool_(context.work.threads()) {
    const std::string file = settings_.text("input", settings_.text("expect"));
    if (settings_.has("module") && file.empty())
      throw Error("--module needs the module's input",
                  {.works = "--expect FILE, with the tensors `input` and `output`"});
    if (settings_.has("module")) {
      inputs_ = read_tensors(file, {"input"});
    } else if (!file.empty()) {
      inputs_ = read_inputs(model_, file);
    } else {
      const std::int64_t batch = settings_.has("seq") ? 1 : usual_batch;
      inputs_ = made_up_inputs(model_, settings_, batch, verified_length);
    }
    extras_ = take_extras(model_, inputs_);
    all_inputs_ = together(inputs_, extras_.all);
    options_ = {.path = settings_.text("module"),
                .inputs = shapes_of(all_inputs_),
                .sequence_parallel = settings_.flag("sequence_parallel"),
                .probes = !settings_.has("expect") || settings_.has("against")};
  }

  Result run() {
    Runner sharded(context_, input_, model_, plan_, options_, context_.processes, pool_, memory_, true);
    const std::int64_t steps = settings_.integer("generate", 0);
    const HostTensor to_decode = steps > 0 ? sequences_for(steps) : HostTensor{};
    report_ = {.subject = fmt::format("{} on {}", input_.label(), to_string(plan_.mesh)),
               .input_shape = inputs_.begin()->second.shape};
    sharded.executor.start(sharded.program, all_inputs_);
    if (options_.probes && context_.processes.is_first()) {
      against_whole(sharded);
    } else {
      context_.work.begin("verifying", loaded_bytes(sharded.program, sharded.cluster.local()));
      while (const Instruction* probe = sharded.executor.advance()) sharded.executor.collect(probe->inputs[0]);
    }
    if (settings_.has("expect")) against_expected(sharded);
    if (steps > 0) against_full_pass(sharded, to_decode, steps);
    if (!settings_.has("module")) report_.not_run = idle_parts(sharded.program);
    sharded.weights.finish();
    gather_problems(sharded.weights);
    return to_result(report_);
  }

 private:
  /// The two run in step, so memory does not grow with depth. After each module the whole model goes on from the
  /// ranks' result. So every module is judged on equal inputs, and errors neither add up nor spread the blame.
  void against_whole(Runner& sharded) {
    const auto original = settings_.has("against") ? std::make_unique<Input>(context_, "against") : nullptr;
    if (original) original->arrange_like(input_);
    const Input& source = original ? *original : input_;
    const bool runs_adapter = input_.is_adapter() || (settings_.has("adapter") && !input_.is_output());
    Model model = source.uncut(plan_.family, !original || !input_.checkpoint().plan,
                               runs_adapter ? Joining::attach : Joining::fold);
    const auto dtypes = dtypes_for(context_, source, model, input_, plan_);
    if (const std::int64_t rounded = round_alike(model, dtypes, source.precise_tensors(), report_.problems);
        rounded > 0) {
      context_.work.note(
          fmt::format("{} of the whole model are first rounded to the shards' dtype", plural(rounded, "tensor")));
    }
    if (original) audit(*original, !runs_adapter);
    if (original) compare_unread(model, sharded.program);
    report_.against_itself = !original && input_.checkpoint().plan.has_value();
    report_.reference = whole_reference(original ? original->label() : "", report_.against_itself);
    ProcessGroup alone;
    Runner whole(context_, source, model, plan(context_.registry, model, {}, {}), options_, alone, pool_, memory_,
                 false);
    context_.work.begin("verifying",
                        loaded_bytes(sharded.program, sharded.cluster.local()) + loaded_bytes(whole.program, {0, 1}));
    whole.executor.start(whole.program, all_inputs_);
    while (const Instruction* probe = sharded.executor.advance()) {
      const ValueType& type = sharded.program.values[probe->inputs[0]];
      std::vector<Held> parts = sharded.executor.collect(probe->inputs[0]);
      const Instruction* twin = whole.executor.advance();
      // The paths may differ by a prefix that one checkpoint leaves off.
      const bool is_twin = twin != nullptr && (twin->path.ends_with(probe->path) || probe->path.ends_with(twin->path));
      if (!is_twin || whole.program.values[twin->inputs[0]].shape != type.shape) {
        throw Error(fmt::format("{} and {} are different models", input_.label(), source.label()),
                    {.cause = fmt::format("they part ways at {}", probe->path)});
      }
      if (type.dtype != DType::f32) continue;
      const HostTensor expected = std::move(whole.executor.collect(twin->inputs[0]).front().values);
      const Comparison comparison = compare(parts, expected, relative_tolerance(probe->attributes.real("terms", 1)));
      if (!probe->path.empty() || !comparison.agrees())
        report_.modules.push_back(
            {probe->path.empty() ? sharded.program.outputs.front().first : probe->path, comparison});
      whole.executor.overwrite(twin->inputs[0], assemble(std::move(parts), type.shape, type.dtype));
    }
    whole.weights.finish();
  }

  /// Running shows nothing of files, of tensors that no step reads, or of keys that matter only for longer inputs.
  void audit(const Input& original, bool is_folded) {
    if (settings_.has("module") || input_.is_adapter() != original.is_adapter()) return;
    Findings findings;
    context_.ask<Auditor>().compare(input_, original, is_folded, findings);
    report_.problems.insert(report_.problems.end(), findings.problems.begin(), findings.problems.end());
    if (original.is_adapter()) return;
    // Dequantising renames.
    if (says_quantised(context_.registry, original.config()) != says_quantised(context_.registry, input_.config()))
      return;
    const std::set<std::string> ours = input_.model(plan_.family, {}).undescribed;
    const Model theirs = original.model(original.family().empty() ? plan_.family : original.family(), {});
    for (const std::string& name : theirs.undescribed) {
      // One side may leave a prefix off.
      const auto is_it = [&](const std::string& own) { return own.ends_with(name) || name.ends_with(own); };
      if (!ours.contains(name) && !ends_like_any(theirs.leftovers, name) && std::ranges::none_of(ours, is_it))
        report_.problems.push_back(fmt::format("{}: it is missing from {}", name, input_.label()));
    }
  }

  /// A tower that is not run, or a prediction layer, can only be compared value by value.
  void compare_unread(const Model& original, const Program& program) {
    if (settings_.has("module") || !input_.checkpoint().absent.empty()) return;
    std::set<std::string> seen;
    for (const auto& [name, weight] : program.weights) {
      seen.insert(name);
      seen.insert(weight.members.begin(), weight.members.end());
    }
    const auto as_tensor = [](const Parameter& one) {
      return StateDict::Tensor{one.name, one.dtype, one.shape(), one.source};
    };
    std::vector<Pair> pairs;
    walk("", *model_.root, [&](const std::string& path, const NodePtr& node) {
      const auto* ours = node_as<Parameter>(*node);
      if (ours == nullptr || !ours->source || !seen.insert(ours->name).second) return true;
      if (const auto theirs = original.root->find_as<Parameter>(path); theirs && theirs->source)
        pairs.push_back({as_tensor(*ours), as_tensor(*theirs)});
      return true;
    });
    report_.has_compared_values = true;
    if (pairs.empty()) return;
    compare_values(pairs, context_.work);
    Findings findings;
    std::vector<std::string> explained;
    add_differences(pairs, context_, findings, explained);
    report_.problems.insert(report_.problems.end(), explained.begin(), explained.end());
  }

  void against_expected(Runner& sharded) {
    const std::string path = settings_.text("expect");
    report_.reference += (report_.reference.empty() ? "" : " and ") + path;
    // Of several outputs the file need have only one.
    const auto entries = safetensors::read_header(path).entries;
    auto outputs = sharded.program.outputs;
    std::erase_if(outputs, [&](const auto& output) {
      return std::ranges::count(entries, output.first, &safetensors::Entry::name) == 0;
    });
    for (const auto& [name, value] : outputs.empty() ? sharded.program.outputs : outputs) {
      const std::vector<Held> parts = sharded.executor.collect(value);
      if (!context_.processes.is_first()) continue;
      const HostTensor expected = std::move(read_tensors(path, {name}).at(name));
      const Shape& shape = sharded.program.values[value].shape;
      if (expected.shape != shape || expected.dtype != DType::f32) {
        throw Error(fmt::format("the expected {} is {} {}, but the model gives floats {}", name,
                                name_of(expected.dtype), bracketed(expected.shape), bracketed(shape)),
                    {.where = path});
      }
      report_.modules.push_back(
          {settings_.text("module", name),
           compare(parts, expected, relative_tolerance(terms_in(sharded.program)) + rounding_of(path, name))});
    }
  }

  /// The input with made-up tokens after it: a model's own choices may repeat one token, which would hide a fault.
  /// Where positions run out, the input gives way. A module's input cannot be made up, so its last rows serve.
  HostTensor sequences_for(std::int64_t steps) const {
    const HostTensor& given = inputs_.begin()->second;
    HostTensor all = given;
    if (!settings_.has("module")) {
      require_token_inputs(model_, settings_);
      TraceOptions options = options_;
      options.capacity = given.shape[1];
      require_decoder(trace(context_.registry, model_, plan_, options), inputs_, settings_);
      const auto shapes = sample_shapes(model_, {}, given.shape[0], checked_add(given.shape[1], steps));
      all = random_inputs(model_, shapes).begin()->second;
      avoid_placeholders(facts_of(*model_.root), all);
    }
    const std::int64_t length = all.shape.size() < 2 ? 0 : all.shape[1];
    if (steps >= length) {
      const char* limit = settings_.has("module") ? "the module's input has " : "the model has positions for ";
      throw Error(fmt::format("{} cannot follow a prompt", plural(steps, "step")),
                  {.where = settings_["generate"].origin(),
                   .cause = limit + plural(length, "token"),
                   .works = length > 1 ? fmt::format("--generate {}", length - 1) : ""});
    }
    const HostTensor prompt = tokens_of(given, 0, length - steps);
    copy_region(whole(prompt.shape), all.dtype, whole(prompt.shape), prompt.bytes, whole(all.shape), all.bytes);
    return all;
  }

  void against_full_pass(Runner& sharded, const HostTensor& sequences, std::int64_t steps) {
    Executor executor(sharded.cluster, context_.registry, *model_.root, sharded.weights.reader(),
                      weights_fit_in_memory(sharded.program));
    context_.work.begin("decoding", 0);
    report_.decoded_steps = steps;
    report_.prompt_length = sequences.shape[1] - steps;
    TraceOptions of_tokens = options_;
    of_tokens.inputs = shapes_of(inputs_);
    report_.decoded = compare_decoding(
        executor, [&](const TraceOptions& options) { return trace(context_.registry, model_, plan_, options); },
        of_tokens, sequences, report_.prompt_length, relative_tolerance, extras_);
    for (ModuleComparison& module : report_.decoded) {
      if (module.path.empty()) module.path = sharded.program.outputs.front().first;
    }
  }

  std::vector<std::string> idle_parts(const Program& program) const {
    std::vector<std::string> towers = facts_of(*model_.root).towers;
    std::erase_if(towers, [&](const std::string& path) {
      const auto below = program.weights.lower_bound(path + ".");
      return program.weights.contains(path) || (below != program.weights.end() && below->first.starts_with(path + "."));
    });
    const std::vector<std::string>& predictions = facts_of(*model_.root).predictions;
    towers.insert(towers.end(), predictions.begin(), predictions.end());
    return towers;
  }

  /// End to end, each block's rounding adds to that of those before it.
  double terms_in(const Program& program) const {
    std::int64_t width = 1;
    for (const Instruction& instruction : program.instructions) {
      if (instruction.kind != Instruction::Kind::op) continue;
      const ValueType& operand = program.values[instruction.inputs.front()];
      if (operand.dtype == DType::f32 && !operand.shape.empty() &&
          operand.shape != program.values[program.outputs.front().second].shape)
        width = operand.shape.back();
    }
    std::int64_t blocks = 0;
    for (const auto& cell : plan_.cells) blocks += std::ssize(cell);
    return static_cast<double>(width) *
           static_cast<double>(settings_.has("module") ? 1 : std::max<std::int64_t>(1, blocks));
  }

  /// A NaN may lie in a row of a table that no input reached.
  void gather_problems(const Weights& weights) {
    Data::List own;
    for (const auto& [name, rank] : weights.non_finite()) own.push_back({{"tensor", name}, {"rank", rank}});
    for (const std::string& message : context_.processes.gather(Data(std::move(own)).json())) {
      const Data found = message.empty() ? Data() : parse_json(message, "a process's findings");
      for (const Data& entry : found.as_list())
        report_.non_finite.emplace_back(entry.text("tensor"), entry["rank"].as_int());
    }
    // Each process knows only of the damage in what it has read.
    std::set<std::string> told;
    for (const std::string& message : context_.processes.gather(Data(own_damage()).json())) {
      const Data found = message.empty() ? Data() : parse_json(message, "a process's findings");
      for (std::string& problem : found.as_texts()) {
        if (told.insert(problem).second) report_.problems.push_back(std::move(problem));
      }
    }
  }

  std::vector<std::string> own_damage() const {
    const Checkpoint& checkpoint = input_.checkpoint();
    std::vector<std::string> problems;
    for (const SideFile& side : checkpoint.side_files) {
      if (!side.checksum || !input_.is_config(side)) continue;
      const std::uint64_t checksum = stream_side_file(checkpoint, side, [](auto... /*stretch*/) {});
      if (std::string problem = side_file_problem(checkpoint, side, checksum); !problem.empty())
        problems.push_back(std::move(problem));
    }
    // With a file absent every tensor has gaps, and each rank has verified its own file as it read.
    if (!checkpoint.absent.empty()) return problems;
    for (const auto& source : input_.sources()) {
      for (std::string& problem : source->problems()) problems.push_back(std::move(problem));
    }
    return problems;
  }

  const Context& context_;
  const Data& settings_;
  Input input_;
  Model model_;
  Plan plan_;
  /// Without the optional ones.
  Inputs inputs_;
  PromptExtras extras_;
  Inputs all_inputs_;
  TraceOptions options_;
  Memory memory_;
  ThreadPool pool_;
  VerifyReport report_;
};

}  // namespace

Result verify_command(const Context& context) { return Verification(context).run(); }

}  // namespace shardwright
