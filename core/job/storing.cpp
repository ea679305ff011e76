#include "job/storing.hpp"

#include <fmt/format.h>

#include <numeric>

#include "base/text.hpp"
#include "formats/builtin.hpp"
#include "formats/side_files.hpp"
#include "job/config_update.hpp"
#include "job/output_naming.hpp"

namespace shardwright {

StateDict converted(const Context& context, const Input& input, const PlannedModel& planned) {
  const Checkpoint& source = input.checkpoint();
  StateDict state{{}, {}, source.side_files, source.metadata, source.account};
  for (const auto& parameter : planned.parameters)
    state.tensors.push_back({parameter->name, parameter->dtype, parameter->shape(), parameter->source});
  for (SideFile& side : state.files) {
    side.source = path_of(source, side);
    if (side.name != config_name) continue;
    if (const std::string text = updated_config(input, planned.plan, context.settings["output"]); !text.empty())
      side = {.name = side.name, .size_bytes = std::ssize(text), .literal = text};
  }
  try {
    state.config = input.config();
    if (context.settings["output"].flag("dequantise") && !state.config.is_null())
      state.config.set("quantization_config", {});
  } catch (const Error&) {
    state.config = {};
  }
  for (const std::string& note : source.notes) context.work.note(note);
  return state;
}

/// An item with its parameter's shape is cut as that is. Any other goes whole to the ranks that have its parameter.
void add_training_state(const Context& context, const Input& input, const std::string& format, StateDict& state,
                        Plan& plan) {
  const TrainingState& training = input.training_state();
  if (training.items.empty()) return;
  if (!keeps_training_state(context, format)) {
    state.account.leave_out(top_keys(training), "training state");
    return;
  }
  const auto sources = input.training_sources();
  std::map<std::string, std::size_t> numbers;
  for (const PlannedTensor& tensor : plan.tensors) numbers.emplace(tensor.name, numbers.size());
  for (const auto& [alias, name] : plan.ties) {
    if (numbers.contains(name)) numbers.emplace(alias, numbers[name]);
  }
  Shape all_stages(static_cast<std::size_t>(plan.mesh.size("pp")));
  std::iota(all_stages.begin(), all_stages.end(), 0);
  for (std::size_t i = 0; i < training.items.size(); ++i) {
    const auto& [item, entry, owner] = training.items[i];
    if (numbers.contains(item.name)) {
      throw Error(fmt::format("the model and the training state both have {}", item.name), {.works = "--weights-only"});
    }
    const PlannedTensor* parameter =
        owner && numbers.contains(owner->parameter) ? &plan.tensors[numbers[owner->parameter]] : nullptr;
    PlannedTensor tensor{"", item.dtype, item.shape, Spec::replicated(item.shape.size()),
                         parameter != nullptr ? parameter->stages : all_stages};
    if (!entry.is_opaque && parameter != nullptr && parameter->shape == item.shape) {
      tensor = *parameter;
    } else if (!entry.is_opaque && !item.shape.empty() && plan.mesh.size("fsdp") > 1) {
      tensor.spec.dims.front().push_back({{"fsdp"}});
    }
    tensor.name = item.name;
    tensor.dtype = item.dtype;
    plan.tensors.push_back(std::move(tensor));
    state.tensors.push_back({item.name, item.dtype, item.shape, sources[i], entry, true, owner});
  }
}

Payload payload_of(const Context& context, const Input& input, const std::string& format, StateDict state, Plan plan) {
  plan.mesh = plan.mesh.stored();
  Payload payload{.format = format, .label = input.label(), .folder = input.checkpoint().folder};
  if (!output_naming(context, input, format).empty())
    payload.start.provenance = apply_naming(context, input, format, state, plan);
  for (const auto& [name, why, works] : state.account.objections)
    throw Error(fmt::format("cannot carry {}", name), {.cause = why, .works = works + "; --drop " + name});
  context.account.add(state.account);

  const Data::List model_path =
      keeps_training_state(context, format) ? input.training_state().model_path : Data::List();
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (!tensor.source) throw Error(fmt::format("{} has no values to write", tensor.name));
    payload.sources.push_back(tensor.source);
    if (tensor.entry) {
      payload.start.entries[tensor.name] = *tensor.entry;
    } else if (!model_path.empty()) {
      (payload.start.entries[tensor.name].path = model_path).emplace_back(tensor.name);
    }
  }
  payload.plan = std::move(plan);
  payload.side_files = std::move(state.files);
  payload.start.metadata = std::move(state.metadata);
  if (format == native_format) record_entries(payload.start);
  payload.finish = [open = input.open(), &work = context.work](bool is_resumed) { open->finish(is_resumed, work); };
  return payload;
}

}  // namespace shardwright
