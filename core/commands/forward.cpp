// forward: runs the ranks on given ids, and may go on to generate.
#include <fmt/format.h>

#include <chrono>
#include <cstring>
#include <shardwright/checked.hpp>
#include <shardwright/text.hpp>

#include "commands/commands.hpp"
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

/// The likeliest token after each sequence, as [batch, 1]. The first process has the logits, and tells the others.
HostTensor next_tokens(const Inputs& outputs, const std::string& name, std::int64_t batch, ProcessGroup& processes) {
  HostTensor tokens{{batch, 1}, DType::i64};
  for (std::int64_t b = 0; b < batch && processes.is_first(); ++b) {
    const HostTensor& logits = outputs.at(name);
    const auto last = logits.as<float>().subspan(((b + 1) * logits.shape[1] - 1) * logits.shape[2], logits.shape[2]);
    tokens.as<std::int64_t>()[b] = std::ranges::max_element(last) - last.begin();
  }
  const std::string agreed =
      processes.broadcast({reinterpret_cast<const char*>(tokens.bytes.data()), tokens.bytes.size()});
  std::memcpy(tokens.bytes.data(), agreed.data(), agreed.size());
  return tokens;
}

/// Decodes greedily from the state that the prompt's run left. Returns the prompt with the new tokens after it.
HostTensor generate(Executor& executor, const Program& step, const HostTensor& prompt, const Inputs& first,
                    const Inputs& lasting, std::int64_t tokens, const Context& context) {
  const std::int64_t batch = prompt.shape[0];
  const std::int64_t length = prompt.shape[1];
  const std::string& logits = step.outputs.front().first;
  HostTensor all{{batch, length + tokens}, DType::i64};
  copy_region(whole(prompt.shape), all.dtype, whole(prompt.shape), prompt.bytes, whole(all.shape), all.bytes);
  Inputs inputs{{step.instructions.front().name, next_tokens(first, logits, batch, context.processes)}};
  HostTensor& latest = inputs.begin()->second;
  inputs.insert(lasting.begin(), lasting.end());
  for (std::int64_t position = length;; ++position) {
    for (std::int64_t b = 0; b < batch; ++b)
      all.as<std::int64_t>()[b * all.shape[1] + position] = latest.as<std::int64_t>()[b];
    if (position + 1 == all.shape[1]) return all;
    context.work.advance(0);
    latest = next_tokens(executor.run(step, inputs, position), logits, batch, context.processes);
  }
}

}  // namespace

Result forward_command(const Context& context) {
  const Data& settings = context.settings;
  const Input input(context, "model");
  if (!settings.has("input"))
    throw Error("no input is given", {.works = "--input FILE: safetensors with input_ids of shape [batch, sequence]"});
  if (!settings["output"].has("path")) throw Error("no output is given", {.works = "-o FILE"});
  const std::filesystem::path target = settings["output"].text("path");
  const Model model = input.prepared(Joining::attach);
  const Plan plan = input.plan_of(model);
  guard_sources(settings, context.originals, target);
  guard_files(context, Data::List(1, settings["output"]["path"]));

  Weights weights(input, plan, context.work);
  const std::int64_t tokens = settings.integer("generate", 0);
  if (tokens > 0) require_token_inputs(model, settings);
  Inputs inputs = read_inputs(model, settings.text("input"), std::max<std::int64_t>(0, tokens - 1));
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
  Result result{.data = {{"output", target.string()}, {"seconds", seconds}},
                .text = fmt::format("ran {} on {} ({:.2f} s)\n", ran, to_string(plan.mesh), seconds)};
  if (tokens > 0) {
    options.inputs = shapes_of(together({{inputs.begin()->first, tokens_of(prompt, 0, 1)}}, extras.lasting));
    options.states = program.states;
    const Program step = trace(context.registry, model, plan, options);
    context.work.begin("generating", 0);
    start = Clock::now();
    const HostTensor ids = generate(executor, step, prompt, outputs, extras.lasting, tokens, context);
    // The first token comes from the prompt's own run.
    const double rate = static_cast<double>(prompt.shape[0]) *
                        (tokens > 1 ? static_cast<double>(tokens - 1) / seconds_since(start) : 1 / seconds);
    outputs.emplace("output_ids", ids);
    result.data.set("tokens_per_second", rate);
    result.text +=
        fmt::format("generated {} at {:.1f} tokens per second\n", plural(tokens * prompt.shape[0], "token"), rate);
  }
  if (!context.processes.is_first()) return result;
  std::int64_t size_bytes = 0;
  for (const auto& [name, tensor] : outputs) size_bytes += std::ssize(tensor.bytes);
  write_file(context, settings["output"]["path"], size_bytes, [&](WritableFile& file) { save_tensors(outputs, file); });
  std::vector<std::string> written;
  Data& shapes = result.data.set("tensors", {});
  for (const auto& [name, tensor] : outputs) {
    written.push_back(fmt::format("{} {}", name, bracketed(tensor.shape)));
    shapes.push({{"name", name}, {"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}});
  }
  result.text += fmt::format("wrote {}: {}\n", target.string(), join(written));
  return result;
}

}  // namespace shardwright
