#include "job/storing.hpp"

#include <fmt/format.h>

#include <numeric>

#include "base/text.hpp"
#include "checkpoint/builtin.hpp"
#include "checkpoint/description.hpp"
#include "checkpoint/dropping.hpp"
#include "checkpoint/filling.hpp"
#include "checkpoint/json_files.hpp"
#include "checkpoint/safetensors.hpp"
#include "checkpoint/side_files.hpp"
#include "checkpoint/tensors.hpp"
#include "job/output_naming.hpp"
#include "model/cast.hpp"
#include "model/encoder.hpp"
#include "model/reading.hpp"

namespace shardwright {

namespace {

/// Weights that travel as a file, such as a prediction layer that no index lists, are not decoded.
void object_to_quantised_files(const Registry& registry, StateDict& state) {
  std::erase_if(state.files, [&](const SideFile& side) {
    if (!side.name.ends_with(".safetensors") || contains(side.name, '/')) return false;
    StateDict inside;
    for (safetensors::Entry& entry : safetensors::read_header(side.source).entries)
      inside.tensors.push_back({std::move(entry.name), entry.dtype, std::move(entry.shape)});
    const std::string packed = packed_tensor_in(registry, parameters_of(inside));
    if (!packed.empty())
      state.account.object(side.name, fmt::format("no index lists it, so its {} would stay quantised", packed),
                           "its tensors in the model's index");
    return !packed.empty();
  });
}

void follow_dtype(const Context& context, const Input& input, StateDict& state) {
  const Data& options = context.settings["output"];
  if (options.flag("dequantise")) {
    forget_quantisation(state, context.registry);
    object_to_quantised_files(context.registry, state);
  }
  const std::optional<DType> dtype = main_dtype(state);
  const bool is_other = dtype != main_dtype(input.state());
  if (!dtype || (!is_other && !options.has("dtype"))) return;
  // A loader casts all to the config's dtype, also what a mutator was told to leave.
  const auto is_wide = [](const StateDict::Tensor& tensor) {
    return tensor.dtype == DType::f32 && tensor.shape.size() > 1;
  };
  if (context.settings.has("mutator") && !options.has("dtype") && main_dtype(input.state()) == DType::f32 &&
      std::ranges::any_of(state.tensors, is_wide))
    return;
  // Scales keep their dtype, and may well outnumber the plain weights.
  const bool has_scales = options.has("dtype") && says_quantised(state.config);
  describe_dtype(state, has_scales ? float_dtype_from(options["dtype"]) : *dtype, is_other);
}

}  // namespace

void leave_out_training_state(const Input& input, const std::string& why, Account& account) {
  std::map<std::string, std::int64_t> bytes;
  for (const StateDict::Tensor& tensor : input.state().tensors) {
    if (tensor.is_training_state)
      bytes[dotted({tensor.entry->path.front()})] += bytes_of(tensor.dtype, count(tensor.shape));
  }
  std::int64_t total = 0;
  for (const auto& entry : bytes) total += entry.second;
  for (const auto& entry : bytes)
    account.leave_out(entry.first, fmt::format("training state, {} in all, {}", human_bytes(total), why));
}

StateDict converted(const Context& context, const Input& input, const PlannedModel& planned, HeadCopy copy) {
  const StateDict& source = input.state();
  StateDict state{{}, source.config, source.files, source.metadata, source.account};
  std::map<std::string, StateEntry> entries;
  for (const StateDict::Tensor& tensor : source.tensors) {
    if (tensor.entry && !tensor.is_training_state) entries[tensor.name] = *tensor.entry;
  }
  for (const auto& parameter : planned.parameters) {
    state.tensors.push_back({parameter->name, parameter->dtype, parameter->shape(), parameter->source});
    if (const auto entry = entries.find(parameter->name); entry != entries.end())
      state.tensors.back().entry = entry->second;
  }
  if (const Input* adapter = input.adapter()) take_adapter_files(state, adapter->state());
  follow_dtype(context, input, state);
  if (!state.config.is_null() && is_tied(context.registry, state.config) && input.checkpoint().absent.empty())
    settle_tie(state, context.registry, input.vocabulary(state), copy, context.settings["set"], context.work);
  if (!state.config.is_null() && state.file(config_name) == nullptr) write_json(state, config_name, state.config);
  std::ranges::sort(state.files, natural_less, &SideFile::name);
  for (const std::string& note : input.checkpoint().notes) context.work.note(note);
  return state;
}

/// An item with its parameter's shape is cut as that is. Any other goes whole to the ranks that have its parameter.
void add_training_state(const Context& context, const Input& input, const std::string& format, StateDict& state,
                        Plan& plan) {
  if (!input.has_training_state()) return;
  if (!keeps_training_state(context, format)) {
    const bool by_choice = context.settings.flag("weights_only");
    return leave_out_training_state(
        input, by_choice ? "as --weights-only says" : fmt::format("and `{}` holds only a model", format),
        state.account);
  }
  std::map<std::string, std::size_t> numbers;
  for (const PlannedTensor& tensor : plan.tensors) numbers.emplace(tensor.name, numbers.size());
  for (const auto& [alias, name] : plan.ties) {
    if (numbers.contains(name)) numbers.emplace(alias, numbers[name]);
  }
  Shape all_stages(static_cast<std::size_t>(plan.mesh.size("pp")));
  std::iota(all_stages.begin(), all_stages.end(), 0);
  for (const StateDict::Tensor& item : input.state().tensors) {
    if (!item.is_training_state) continue;
    const StateEntry& entry = *item.entry;
    const auto& owner = item.owner;
    if (!entry.problem.empty()) {
      throw Error(fmt::format("cannot read the training state {}", item.name),
                  {.cause = entry.problem, .works = "--weights-only leaves it out"});
    }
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
    state.tensors.push_back(item);
  }
}

Payload payload_of(const Context& context, const Input& input, const std::string& format, StateDict state, Plan plan) {
  plan.mesh = plan.mesh.stored();
  Payload payload{.format = format, .label = input.label(), .folder = input.checkpoint().folder};
  if (!output_naming(context, input, format).empty())
    payload.start.provenance = apply_naming(context, input, format, state, plan);
  drop_files(state, context.settings["drop"].as_texts());
  require_settled(state.account, input.setting("drop"));
  context.account.add(state.account);

  const Data::List model_path = keeps_training_state(context, format) ? input.model_path() : Data::List();
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (!tensor.source) throw Error(fmt::format("{} has no values to write", tensor.name));
    payload.sources.push_back(tensor.source);
    if (tensor.entry && (tensor.is_training_state || !model_path.empty())) {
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
