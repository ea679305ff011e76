#include "job/storing.hpp"

#include <fmt/format.h>

#include <numeric>
#include <shardwright/text.hpp>

#include "checkpoint/dropping.hpp"
#include "checkpoint/native/native.hpp"
#include "job/abridging.hpp"
#include "job/arranging.hpp"
#include "job/likeness.hpp"
#include "job/output_naming.hpp"
#include "job/quantising.hpp"
#include "plan/planner.hpp"

namespace shardwright {
namespace {

void put_config_among_files(StateDict& state) {
  if (!state.config.is_null() && state.file(config_name) == nullptr) write_json(state, config_name, state.config);
  std::ranges::sort(state.files, natural_less, &SideFile::name);
}

void require_repackable(const Input& input) {
  if (input.is_adapter()) {
    throw Error(fmt::format("{} is an adapter, and --like and --quantise write a whole model", input.label()),
                {.works = fmt::format("its base as the model, with --adapter {}", input.label())});
  }
  for (const char* key : {"dtype", "dequantise"}) {
    const Data& given = input.settings()["output"][key];
    if (input.setting("like").is_null() || given.is_null() || given == Data(false)) continue;
    throw Error(
        fmt::format("--like and --{} do not go together", key),
        {.where = given.origin(), .cause = "the release says how each tensor is stored", .works = "one of them"});
  }
}

/// Whether its weights come out plain, and are not tied to their names by the user or by training state.
bool may_restack(const Context& context, const Input& input, bool keeps_state) {
  return (input.is_repacked() || context.settings["output"].flag("dequantise")) && !keeps_state &&
         context.settings["names"] != Data(stored_names) && !packed_tensor_in(context.registry, input.state()).empty();
}

Conversion described_anew(const Context& context, const Input& input, StateDict state) {
  Model model = input.decoded(state, read_choices(context.registry, context.settings).rules);
  state.tensors = stored_tensors(model);
  return {std::move(model), std::move(state)};
}

StateDict with_config_and_files(const Context& context, const Input& input, std::vector<StateDict::Tensor> tensors,
                                HeadCopy copy) {
  if (const Data& output = context.settings["output"]; output.has("keep_plain") && !output.has("quantise")) {
    throw Error("--keep-plain goes only with --quantise",
                {.where = output["keep_plain"].origin(), .works = "both, or neither"});
  }
  const StateDict& source = input.state();
  StateDict state{std::move(tensors), source.config, source.files, source.metadata, source.account};
  std::map<std::string, StateEntry> entries;
  for (const StateDict::Tensor& tensor : source.tensors) {
    if (tensor.entry && !tensor.is_training_state) entries[tensor.name] = *tensor.entry;
  }
  for (StateDict::Tensor& tensor : state.tensors) {
    if (const auto entry = entries.find(tensor.name); entry != entries.end()) tensor.entry = entry->second;
  }
  context.ask<ModelLibrary>().describe(input, copy, state);
  put_config_among_files(state);
  for (const std::string& note : input.checkpoint().notes) context.work.note(note);
  return state;
}

}  // namespace

std::vector<StateDict::Tensor> stored_tensors(const Model& model) {
  const auto parameters = tensors_of(model);
  std::vector<StateDict::Tensor> tensors;
  tensors.reserve(parameters.size());
  for (const auto& parameter : parameters)
    tensors.push_back({parameter->name, parameter->dtype, parameter->shape(), parameter->source});
  return tensors;
}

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

StateDict converted(const Context& context, const Input& input, const Model& model, HeadCopy copy) {
  return with_config_and_files(context, input, stored_tensors(model), copy);
}

Conversion repacked(const Context& context, Input& input, HeadCopy copy) {
  require_repackable(input);
  context.ask<Auditor>().require_whole_model(input);
  const bool has_release = !input.setting("like").is_null();
  if (!has_release) input.arrange(form_to_write(context, input, context.ask<ModelLibrary>().format()));
  const Model plain = input.plain(has_release);
  StateDict state = converted(context, input, plain, has_release ? HeadCopy::drop : copy);
  if (has_release) store_like(context, input, plain, copy, state);
  if (!has_release && may_restack(context, input, false)) undo_unstacking(context, state);
  if (const Data& scheme = input.setting("output")["quantise"]; !scheme.is_null()) {
    if (!packed_tensor_in(context.registry, state).empty()) {
      throw Error("--like and --quantise do not go together",
                  {.where = scheme.origin(), .cause = "the release is quantised already", .works = "one of them"});
    }
    quantise_by_scheme(context, input, state);
  }
  put_config_among_files(state);
  return described_anew(context, input, std::move(state));
}

Conversion conversion_to(const Context& context, Input& input, const std::string& format, bool is_cut) {
  input.require_weights();
  input.require_convertible();
  if (context.settings.has("family")) input.family();
  if (format == context.ask<ModelLibrary>().format() && context.settings["names"] != Data(stored_names))
    context.ask<AdapterFormat>().require_loadable(input);
  context.ask<Auditor>().require_complete(input);
  const bool has_naming = !output_naming(context, input, format).empty();
  const HeadCopy copy = has_naming ? HeadCopy::drop : HeadCopy::keep;
  if (input.is_repacked()) return repacked(context, input, copy);
  if (!has_naming) input.arrange(form_to_write(context, input, format));
  const bool is_whole = !is_cut || has_naming;
  if (is_whole) context.ask<Auditor>().require_whole_model(input);
  if (std::optional<Abridged> found = abridged_for_writing(input, is_whole))
    return {found->model, with_config_and_files(context, input, found->tensors(), copy), found->firsts};
  const Model model = is_whole ? input.whole() : input.model();
  StateDict state = converted(context, input, model, copy);
  const bool keeps_state = input.has_training_state() && keeps_training_state(context, format);
  if (!has_naming && may_restack(context, input, keeps_state) && undo_unstacking(context, state))
    return described_anew(context, input, std::move(state));
  return {model, std::move(state)};
}

void add_training_state(const Context& context, const Input& input, const std::string& format, StateDict& state) {
  if (!input.has_training_state()) return;
  if (input.is_repacked()) return leave_out_training_state(input, "which a served model does without", state.account);
  if (input.holds_adapter()) {
    return leave_out_training_state(input, "which is the folded adapter's; --names stored keeps both as they are",
                                    state.account);
  }
  if (!keeps_training_state(context, format)) {
    const bool by_choice = context.settings.flag("weights_only");
    return leave_out_training_state(
        input, by_choice ? "as --weights-only says" : fmt::format("and `{}` holds only a model", format),
        state.account);
  }
  for (const StateDict::Tensor& item : input.state().tensors) {
    if (!item.is_training_state) continue;
    if (!item.entry->problem.empty()) {
      throw Error(fmt::format("cannot read the training state {}", item.name),
                  {.cause = item.entry->problem, .works = "--weights-only leaves it out"});
    }
    state.tensors.push_back(item);
  }
}

void plan_training_state(const StateDict& state, bool keeps_others_whole, Plan& plan) {
  if (state.tensors.size() == plan.tensors.size()) return;
  std::map<std::string, std::size_t> numbers;
  for (const PlannedTensor& tensor : plan.tensors) numbers.emplace(tensor.name, numbers.size());
  for (const auto& [alias, name] : plan.ties) {
    if (numbers.contains(name)) numbers.emplace(alias, numbers[name]);
  }
  Shape all_stages(static_cast<std::size_t>(plan.mesh.size("pp")));
  std::iota(all_stages.begin(), all_stages.end(), 0);
  for (const StateDict::Tensor& item : state.tensors) {
    if (!item.is_training_state) continue;
    const StateEntry& entry = *item.entry;
    const auto& owner = item.owner;
    if (numbers.contains(item.name)) {
      throw Error(fmt::format("the model and the training state both have {}", item.name), {.works = "--weights-only"});
    }
    const PlannedTensor* parameter =
        owner && numbers.contains(owner->parameter) ? &plan.tensors[numbers[owner->parameter]] : nullptr;
    PlannedTensor tensor{"", item.dtype, item.shape, Spec::replicated(item.shape.size()),
                         parameter != nullptr ? parameter->stages : all_stages};
    if (!entry.is_opaque && parameter != nullptr && parameter->shape == item.shape) {
      tensor = *parameter;
    } else if (!keeps_others_whole && !entry.is_opaque && !item.shape.empty() && plan.mesh.size("fsdp") > 1) {
      tensor.spec.dims.front().push_back({{"fsdp"}});
    }
    tensor.name = item.name;
    tensor.dtype = item.dtype;
    plan.tensors.push_back(std::move(tensor));
  }
}

Payload payload_of(const Context& context, const Input& input, const std::string& format, StateDict state, Plan plan) {
  plan.mesh = plan.mesh.stored();
  plan.unstored = std::vector<PlannedTensor>();
  Payload payload{.format = format, .label = input.label(), .folder = input.checkpoint().folder};
  drop_files(context.registry, state, context.settings["drop"].as_texts());
  require_settled(context.registry, state.account, input.setting("drop"));
  context.account.add(state.account);

  const Data::List model_path = keeps_training_state(context, format) && !input.is_repacked() && !input.holds_adapter()
                                    ? input.model_path()
                                    : Data::List();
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
  payload.input = input.open();
  return payload;
}

}  // namespace shardwright
