#include "job/storing.hpp"

#include <fmt/format.h>

#include <numeric>

#include "base/text.hpp"
#include "formats/builtin.hpp"
#include "formats/naming_write.hpp"
#include "formats/side_files.hpp"
#include "job/config_update.hpp"

namespace shardwright {
namespace {

const Format& format_of(const Context& context, const std::string& name) {
  return context.registry.get<Format>(name, context.settings["output"]["format"].origin());
}

bool nests(const Context& context, const std::string& format) {
  return format_of(context, format).holds_training_state() && !context.settings.flag("weights_only");
}

/// A run is resumed under the names that it was saved with.
bool keeps_spellings(const Context& context, const Input& input, const std::string& format) {
  const Translation& translation = input.translation();
  return format == input.format() && translation.is_applied && !input.training_state().items.empty() &&
         nests(context, format) && !context.settings["output"].has("names") &&
         (translation.renames || input.family().empty());
}

/// An item with its parameter's shape is cut as that is. Any other goes whole to the ranks that have its parameter.
void add_training_state(const TrainingState& state, Stored& stored) {
  StoredModel& model = stored.model;
  std::map<std::string, std::size_t> numbers;
  for (const PlannedTensor& tensor : model.plan.tensors) numbers.emplace(tensor.name, numbers.size());
  for (const auto& [alias, name] : model.plan.ties) {
    if (numbers.contains(name)) numbers.emplace(alias, numbers[name]);
  }
  Shape all_stages(static_cast<std::size_t>(model.plan.mesh.size("pp")));
  std::iota(all_stages.begin(), all_stages.end(), 0);
  for (std::size_t i = 0; i < state.items.size(); ++i) {
    const auto& [item, entry] = state.items[i];
    if (numbers.contains(item.name)) {
      throw Error(fmt::format("the model and the training state both have {}", item.name), {.works = "--weights-only"});
    }
    const auto affixed = parameter_in(item.name, [&](const std::string& name) { return numbers.contains(name); });
    const PlannedTensor* parameter = affixed ? &model.plan.tensors[numbers[affixed->parameter]] : nullptr;
    PlannedTensor tensor{"", item.dtype, item.shape, Spec::replicated(item.shape.size()),
                         parameter != nullptr ? parameter->stages : all_stages};
    if (!entry.is_opaque && parameter != nullptr && parameter->shape == item.shape) {
      tensor = *parameter;
    } else if (!entry.is_opaque && !item.shape.empty() && model.plan.mesh.size("fsdp") > 1) {
      tensor.spec.dims.front().push_back({{"fsdp"}});
    }
    tensor.name = item.name;
    tensor.dtype = item.dtype;
    model.entries[item.name] = entry;
    model.add(std::move(tensor), stored.training_sources[i]);
  }
}

std::string left_out(const TrainingState& state, const std::string& format, bool by_choice) {
  std::int64_t bytes = 0;
  for (const TrainingState::Item& item : state.items) bytes += bytes_of(item.tensor.dtype, count(item.tensor.shape));
  return fmt::format("the training state is left out and not read{}: {} ({})",
                     by_choice ? "" : fmt::format(", since `{}` holds only a model", format), top_keys(state),
                     human_bytes(bytes));
}

void apply_naming(const Context& context, const Input& input, const std::string& naming, const std::string& format,
                  Stored& stored) {
  const Translation& translation = input.translation();
  const bool is_same = naming == translation.naming;
  // Tensors that kept the trainer's names need only be cut again.
  const bool needs_views = !is_same || translation.is_applied;
  const Data& chosen = context.settings["output"]["names"];
  Facts facts{.config = input.config(),
              .arguments = is_same && input.checkpoint().provenance ? input.checkpoint().provenance->arguments : Data(),
              .mesh = stored.model.plan.mesh,
              .dtype = torch_dtype_of(stored.model.plan.tensors),
              .writing = true};
  if (context.settings["output"].flag("dequantise") && !facts.config.is_null())
    facts.config.set("quantization_config", {});
  Convention convention(context.registry, chosen.is_null() ? Data(naming) : chosen, facts);
  const auto refuse = [&](const std::string& cause, const std::string& works) {
    return Error(fmt::format("cannot write {} as `{}`", input.label(), naming), {.cause = cause, .works = works});
  };
  if (needs_views && facts.config.is_null() && !convention["needs"].is_null())
    throw refuse("it has no config.json to give the number of heads, which is never guessed", "--base MODEL");
  if (const auto reasons = convention.reasons("unsupported"); needs_views && !reasons.empty())
    throw refuse("that naming does not describe " + join(reasons), "another format");
  if (needs_views && !convention.holds(convention["applies"]))
    throw refuse("that naming does not map the model type " + facts.config["model_type"].json(), "another format");

  const Data arguments = convention.compute(needs_views ? convention["arguments"] : Data());
  for (const Data& part : {arguments, convention.compute(convention["layout"])}) {
    for (const auto& [key, value] : part.as_table()) facts.arguments.set(key, value);
  }
  convention = convention.with(facts);
  if (needs_views) {
    stored.model = apply_views(
        convention, stored.model,
        {.spellings = keeps_spellings(context, input, format) ? translation.spellings : std::set<std::string>(),
         .keeps_unknown = is_same || convention["needs"].is_null()});
    for (std::string& note : convention.reasons("caveats")) stored.model.notes.push_back(std::move(note));
  }
  apply_cuts(convention, stored.model);
  stored.provenance = {.naming = naming, .arguments = facts.arguments};
}

}  // namespace

std::string output_naming(const Context& context, const Input& input, const std::string& format) {
  if (const Data& chosen = context.settings["output"]["names"]; !chosen.is_null()) return chosen.as_text();
  const std::string own = format_of(context, format).naming();
  return own.empty() && keeps_spellings(context, input, format) ? input.translation().naming : own;
}

static Stored store(const Context& context, const Input& input, const PlannedModel& planned, const std::string& format,
                    bool is_weights_only) {
  Stored stored;
  stored.model.plan = planned.plan;
  stored.model.plan.mesh = planned.plan.mesh.stored();
  for (const auto& parameter : planned.parameters) {
    if (!parameter->source) throw Error(fmt::format("{} has no values to write", parameter->name));
    stored.model.sources.push_back(parameter->source);
  }
  const TrainingState& state = input.training_state();
  const bool is_nested = !is_weights_only && nests(context, format);
  if (is_nested) {
    stored.training_sources = input.training_sources();
    add_training_state(state, stored);
  } else if (!is_weights_only && !state.items.empty()) {
    stored.model.notes.push_back(left_out(state, format, context.settings.flag("weights_only")));
  }
  if (const std::string naming = output_naming(context, input, format); !naming.empty())
    apply_naming(context, input, naming, format, stored);

  stored.entries = stored.model.entries;
  for (const PlannedTensor& tensor : stored.model.plan.tensors) {
    if (!is_nested || state.model_path.empty() || stored.entries.contains(tensor.name)) continue;
    stored.entries[tensor.name].path = state.model_path;
    stored.entries[tensor.name].path.emplace_back(tensor.name);
  }
  return stored;
}

Payload payload_of(const Context& context, const Input& input, const PlannedModel& planned, const std::string& format,
                   bool is_weights_only) {
  const Stored stored = store(context, input, planned, format, is_weights_only);
  const Checkpoint& source = input.checkpoint();
  Payload payload{format, stored.model.plan, stored.model.sources, {}, source.side_files, input.label(), source.folder};
  payload.start.metadata = source.metadata;
  payload.start.entries = stored.entries;
  payload.start.provenance = stored.provenance;
  if (format == native_format) record_entries(payload.start);
  for (SideFile& side : payload.side_files) {
    side.source = path_of(source, side);
    if (side.name != config_name) continue;
    if (const std::string text = updated_config(input, planned.plan, context.settings["output"]); !text.empty())
      side = {.name = side.name, .size_bytes = std::ssize(text), .literal = text};
  }
  payload.finish = [&input, is_weights_only, training = stored.training_sources] {
    for (std::size_t t = 0; t < input.sources().size() && !is_weights_only; ++t) input.sources()[t]->finish();
    for (const auto& one : training) one->finish();
  };
  for (const std::string& note : source.notes) context.work.note(note);
  for (const std::string& note : stored.model.notes) context.work.note(note);
  return payload;
}

}  // namespace shardwright
