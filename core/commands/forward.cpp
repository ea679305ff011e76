// forward: runs the ranks on given ids or text, and may go on to generate.
#include <fmt/format.h>

#include <chrono>
#include <cstring>
#include <optional>
#include <shardwright/checked.hpp>
#include <shardwright/text.hpp>

#include "commands/commands.hpp"
#include "commands/prompt.hpp"
#include "execute/decoding.hpp"
#include "job/runnable.hpp"
#include "job/samples.hpp"
#include "job/single_files.hpp"
#include "job/weights.hpp"
#include "storage/guard.hpp"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

std::int64_t likeliest(std::span<const float> logits, std::span<const std::int64_t> seen, float penalty) {
  std::vector<float> scores(logits.begin(), logits.end());
  for (const std::int64_t id : seen) {
    if (id < std::ssize(scores)) scores[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
  }
  return std::ranges::max_element(scores) - scores.begin();
}

/// Greedy decoding, from the state that the prompt's run left.
class Generation {
 public:
  Generation(const Context& context, const HostTensor& prompt, std::int64_t tokens, Greedy greedy)
      : context_(context),
        greedy_(std::move(greedy)),
        length_(prompt.shape[1]),
        all_{{prompt.shape[0], length_ + tokens}, DType::i64} {
    copy_region(whole(prompt.shape), all_.dtype, whole(prompt.shape), prompt.bytes, whole(all_.shape), all_.bytes);
  }

  /// Returns the prompt with the new tokens after it.
  HostTensor run(Executor& executor, const Program& step, const Inputs& first, Inputs inputs) {
    const std::string& logits = step.outputs.front().first;
    extend(first, logits);
    while (length_ < all_.shape[1] && !contains(greedy_.end_tokens, all_.as<std::int64_t>()[length_ - 1])) {
      context_.work.advance(0);
      inputs.insert_or_assign(step.instructions.front().name, tokens_of(all_, length_ - 1, 1));
      extend(executor.run(step, inputs, length_ - 1), logits);
    }
    return tokens_of(all_, 0, length_);
  }

 private:
  /// The first process has the logits, and tells the others.
  void extend(const Inputs& outputs, const std::string& name) {
    const auto row = [&](std::size_t b) { return all_.as<std::int64_t>().subspan(b * all_.shape[1]); };
    Shape tokens(all_.shape[0]);
    for (std::size_t b = 0; b < tokens.size() && context_.processes.is_first(); ++b) {
      const HostTensor& logits = outputs.at(name);
      const auto last = logits.as<float>().subspan(((b + 1) * logits.shape[1] - 1) * logits.shape[2], logits.shape[2]);
      tokens[b] = likeliest(last, row(b).first(length_), greedy_.repetition_penalty);
    }
    const std::string agreed =
        context_.processes.broadcast({reinterpret_cast<const char*>(tokens.data()), std::span(tokens).size_bytes()});
    std::memcpy(tokens.data(), agreed.data(), agreed.size());
    for (std::size_t b = 0; b < tokens.size(); ++b) row(b)[length_] = tokens[b];
    ++length_;
  }

  const Context& context_;
  /// Only a lone sequence has end tokens.
  Greedy greedy_;
  std::int64_t length_;
  HostTensor all_;
};

void require_input_and_output(const Data& settings) {
  if (settings.has("input") && settings.has("prompt"))
    throw Error("both an input and a prompt are given", {.where = settings["prompt"].origin(), .works = "one of them"});
  if (!settings.has("input") && !settings.has("prompt")) {
    throw Error("no input is given",
                {.works = "--prompt TEXT; or --input FILE: safetensors with input_ids of shape [batch, sequence]"});
  }
  if (settings["output"].has("path") || (settings.has("prompt") && settings.has("generate"))) return;
  throw Error("no output is given",
              {.works = settings.has("prompt") ? "--generate N, for text; or -o FILE, for the logits" : "-o FILE"});
}

void write_outputs(const Context& context, const Inputs& outputs, Result& result) {
  const Data& target = context.settings["output"]["path"];
  std::int64_t size_bytes = 0;
  for (const auto& [name, tensor] : outputs) size_bytes += std::ssize(tensor.bytes);
  write_file(context, target, size_bytes, [&](WritableFile& file) { save_tensors(outputs, file); });
  std::vector<std::string> written;
  result.data.set("output", target.as_text());
  Data& shapes = result.data.set("tensors", {});
  for (const auto& [name, tensor] : outputs) {
    written.push_back(fmt::format("{} {}", name, bracketed(tensor.shape)));
    shapes.push({{"name", name}, {"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}});
  }
  result.text += fmt::format("wrote {}: {}\n", target.as_text(), join(written));
}

/// Runs the model on `inputs`, and generates if the job says so. Returns the outputs, and says what it did.
Inputs run_forward(const Context& context, const Input& input, const Model& model, Inputs inputs, const Greedy& greedy,
                   Result& result) {
  const Data& settings = context.settings;
  const std::int64_t tokens = settings.integer("generate", 0);
  const Plan plan = input.plan_of(model);
  Weights weights(input, plan, context.work);
  const PromptExtras extras = take_extras(model, inputs);
  const Inputs all = together(inputs, extras.all);
  const HostTensor& prompt = inputs.begin()->second;
  TraceOptions options{.inputs = shapes_of(all),
                       .sequence_parallel = settings.flag("sequence_parallel"),
                       .capacity = tokens > 0 ? checked_add(prompt.shape[1], tokens) : 0};
  const Program program = trace(context.registry, model, plan, options);
  require_runnable(context, model, program, false);
  if (tokens > 0) require_decoder(program, inputs, settings);

  ThreadPool pool(context.work.threads());
  Memory memory;
  Cluster cluster(plan.mesh, context.processes, pool, memory);
  const bool keeps_weights = tokens > 1 && weights_fit_in_memory(program);
  if (tokens > 1 && !keeps_weights)
    context.work.note("the weights do not fit in memory as f32, so they are read again for each token");
  Executor executor(cluster, context.registry, *model.root, weights.reader(), keeps_weights);
  context.work.begin("running", loaded_bytes(program, cluster.local()));
  auto start = Clock::now();
  Inputs outputs = executor.run(program, all);
  const double seconds = seconds_since(start);
  weights.finish();

  const std::string ran = prompt.dtype == DType::i64 ? plural(count(prompt.shape), "token")
                                                     : "an input of shape " + bracketed(prompt.shape);
  result.data.set("seconds", seconds);
  result.text = fmt::format("ran {} on {} ({:.2f} s)\n", ran, to_string(plan.mesh), seconds);
  if (tokens == 0) return outputs;

  options.inputs = shapes_of(together({{inputs.begin()->first, tokens_of(prompt, 0, 1)}}, extras.lasting));
  options.states = program.states;
  const Program step = trace(context.registry, model, plan, options);
  context.work.begin("generating", 0);
  start = Clock::now();
  HostTensor ids = Generation(context, prompt, tokens, greedy).run(executor, step, outputs, extras.lasting);
  const std::int64_t made = ids.shape[1] - prompt.shape[1];
  // The first token comes from the prompt's own run.
  const double rate = static_cast<double>(prompt.shape[0]) *
                      (made > 1 ? static_cast<double>(made - 1) / seconds_since(start) : 1 / seconds);
  outputs.emplace("output_ids", std::move(ids));
  result.data.set("tokens_per_second", rate);
  result.text +=
      fmt::format("generated {} at {:.1f} tokens per second\n", plural(made * prompt.shape[0], "token"), rate);
  return outputs;
}

}  // namespace

Result forward_command(const Context& context) {
  const Data& settings = context.settings;
  const Input input(context, "model");
  require_input_and_output(settings);
  const Model model = input.prepared(Joining::attach);
  const Data& target = settings["output"]["path"];
  if (!target.is_null()) {
    guard_sources(settings, context.originals, std::filesystem::path(target.as_text()));
    guard_files(context, Data::List(1, target));
  }
  const std::int64_t tokens = settings.integer("generate", 0);
  if (tokens > 0) require_token_inputs(model, settings);
  const std::int64_t fed_back = std::max<std::int64_t>(0, tokens - 1);
  std::optional<Prompt> prompt;
  if (settings.has("prompt")) prompt.emplace(context, input);
  Inputs inputs = prompt ? token_inputs(model, prompt->ids(), settings["prompt"].origin(), fed_back)
                         : read_inputs(model, settings.text("input"), fed_back);

  Result result;
  const Inputs outputs =
      run_forward(context, input, model, std::move(inputs), prompt ? prompt->greedy() : Greedy(), result);
  if (!context.processes.is_first()) return result;
  if (!target.is_null()) write_outputs(context, outputs, result);
  if (!prompt || tokens == 0) return result;
  const auto ids = outputs.at("output_ids").as<std::int64_t>();
  prompt->tell({ids.begin(), ids.end()}, result);
  return result;
}

}  // namespace shardwright
