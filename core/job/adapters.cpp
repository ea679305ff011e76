#include "job/adapters.hpp"

#include <fmt/format.h>

#include <shardwright/adapter.hpp>
#include <shardwright/storage.hpp>
#include <shardwright/text.hpp>

#include "base/file.hpp"
#include "checkpoint/tensors.hpp"
#include "job/arranging.hpp"
#include "model/encoded.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

/// A revision means nothing to a folder.
std::string base_name(const Context& context, const AdapterConfig& config, const Input& adapter) {
  if (!config.base.is_text()) return {};
  const std::string& name = config.base.as_text();
  const bool is_path = exists(typed_location(context.registry, name, adapter.checkpoint().folder)) || exists(name);
  return is_path || !config.revision.is_text() || config.revision.as_text().empty()
             ? name
             : name + "@" + config.revision.as_text();
}

/// A module whose weight was decoded with a scale of its inputs folded in, and the children that it had.
struct ScaledInput {
  std::string path;
  const Branch* module;
  std::vector<Branch::Child> children;

  bool is_changed() const {
    return !std::ranges::equal(children, module->children(), {}, &Branch::Child::node, &Branch::Child::node);
  }
};

std::vector<ScaledInput> scaled_inputs_in(const Module& root) {
  const auto is_scaled = [](const Branch::Child& child) {
    const auto* weight = node_as<Parameter>(*child.node);
    const auto* encoded = weight != nullptr ? dynamic_cast<const Encoded*>(weight->source.get()) : nullptr;
    return encoded != nullptr && encoded->packing->includes_input_scale;
  };
  std::vector<ScaledInput> found;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    if (const auto* module = node_as<Module>(*node);
        module != nullptr && std::ranges::any_of(module->children(), is_scaled))
      found.push_back({path, module, module->children()});
    return true;
  });
  return found;
}

struct Understood {
  /// The name of its Adapter.
  std::string kind;
  /// Without the keys that the job allows.
  Data config;
  Adapter::Tensors tensors;
};

Understood understand(const Context& context, const Input& adapter) {
  const AdapterConfig saved = context.ask<AdapterFormat>().read(adapter);
  const Data& named = saved.config.at(saved.kind_key);
  Understood read{lower(named.as_text()), saved.config, {}};
  context.registry.get<Adapter>(read.kind, named.origin());
  if (const auto known =
          call_plugin<Adapter>(context.registry, read.kind, [](const Adapter& kind) { return kind.known_keys(); })) {
    read.config = known->without(saved.config, context.settings["allow_key"].as_texts());
    known->require(read.config);
  }
  for (auto& entry : parameters_of(adapter.state())) read.tensors.push_back(std::move(entry.second));
  return read;
}

}  // namespace

Data with_base(const Context& context, const Input& adapter) {
  Data settings = context.settings;
  if (settings.has("base")) return settings;
  // A split adapter's relative path leads nowhere, and that of the original does.
  if (adapter.checkpoint().plan && settings.has("against")) {
    if (const Input original(context, "against"); original.is_adapter() && !original.checkpoint().plan)
      return with_base(context, original);
  }
  const AdapterConfig config = context.ask<AdapterFormat>().read(adapter);
  const Data& name = config.base;
  if (!name.is_text() || name.as_text().empty())
    throw Error(fmt::format("{} is an adapter, and does not name its base model", adapter.label()),
                {.works = "--base MODEL"});
  Data base{{"name", base_name(context, config, adapter)}, {"base", adapter.checkpoint().folder.string()}};
  base.set_origin(name.origin());
  settings.set("base", std::move(base));
  return settings;
}

void require_revision(const Context& context, const Data& model, const Input& opened, const Input& adapter) {
  const AdapterConfig config = context.ask<AdapterFormat>().read(adapter);
  const std::string name = model.text("name");
  // A storage of published models has the one that the adapter names under that name, after the scheme.
  const std::string start = scheme_of(name).empty() ? "" : scheme_of(name) + "://";
  if (!config.base.is_text() || start + config.base.as_text() != name) return;
  if (!start.empty() && !context.registry.get<Storage>(scheme_of(name)).is_read_only()) return;
  const std::string wanted = start + base_name(context, config, adapter);
  if (wanted == name) return;
  const Location trained_on = context.ask<Finder>().locate(context.registry, wanted, {}, config.revision.origin());
  const auto is_same_there = [&](const StoredFile& file) {
    const std::string contents = identity_of(opened.checkpoint().folder / file.name).contents;
    return !contents.empty() && contents == identity_of(trained_on / file.name).contents;
  };
  if (trained_on == opened.path() || (!start.empty() && std::ranges::all_of(opened.checkpoint().files, is_same_there)))
    return;
  throw Error(
      fmt::format("the adapter was trained on the revision {} of {}", config.revision.as_text(), opened.label()),
      {.works = fmt::format("{} as the model; or {}@main, to use that all the same", wanted, opened.label())});
}

void show_tied_head(Model& model, const Registry& registry, const Input& base, const Input& adapter) {
  if (!model.family.empty() || base.config().is_null()) return;
  const Vocabulary tokens = base.vocabulary(base.state());
  if (tokens.table.empty() || !tokens.head.empty()) return;
  const Data head = Reading(registry, {}, base.config()).value("implied_head", true);
  const auto shared = model.root->find_as<Parameter>(tokens.table);
  if (!head.is_text() || !shared || model.root->find(head.as_text())) return;
  const StoredParameters tensors = parameters_of(adapter.state());
  const auto is_adapted = [&](const std::string& weight) {
    const std::vector<std::string> path = split(weight, '.');
    return path.size() > 1 && std::ranges::any_of(tensors, [&](const auto& tensor) {
             return contains(split(tensor.first, '.'), path[path.size() - 2]);
           });
  };
  if (is_adapted(tokens.table) || is_adapted(head.as_text())) insert(*model.root, head.as_text(), shared);
}

void refuse_unseen_tie(const Model& model, const Context& context, const Input& base, const Input& adapter) {
  const Vocabulary tokens = base.vocabulary(base.state());
  if (base.state().find(tokens.head) != nullptr || !context.ask<AdapterFormat>().unties(adapter, tokens.table)) return;
  std::int64_t places = 0;
  for_each_node<Parameter>(*model.root,
                           [&](const Parameter& parameter) { places += parameter.name == tokens.table ? 1 : 0; });
  if (places != 1 || base.config().is_null() ||
      Reading(context.registry, {}, base.config()).value("shares_table", true) != Data(true))
    return;
  throw Error(
      fmt::format("cannot fold the adapter into {}", tokens.table),
      {.cause = "the head shares that tensor and would change with it, and nothing gives the name of a head of its own",
       .works = "keep the adapter beside the model: split it on its own, with --base"});
}

void fit_base(StateDict& state, const Context& context, const Input& base, const Input& adapter) {
  const Understood read = understand(context, adapter);
  std::vector<TrainedTensor> trained = call_plugin<Adapter>(
      context.registry, read.kind, [&](const Adapter& kind) { return kind.trained_on(read.config, read.tensors); });
  context.ask<ModelLibrary>().fit_to_adapter(base, {adapter, read.config, std::move(trained)}, state);
}

void join_adapter(Model& model, const Context& context, const Input& base, const Input& adapter, Joining how) {
  const Understood read = understand(context, adapter);
  for (const auto& tensor : read.tensors) model.added.insert(tensor->name);
  const std::vector<ScaledInput> scaled = scaled_inputs_in(*model.root);
  const Data config = base.config();
  locate_in_memory(context, config, *model.root);
  call_plugin<Adapter>(context.registry, read.kind, [&](const Adapter& kind) {
    return kind.join(how, read.config, read.tensors, config)->apply("", model.root);
  });
  for_each_node<Parameter>(*model.root, [](Parameter& parameter) { parameter.in_memory = nullptr; });
  if (const auto changed = std::ranges::find_if(scaled, &ScaledInput::is_changed); changed != scaled.end()) {
    throw Error(
        fmt::format("an adapter on {} is not implemented", changed->path),
        {.cause = "the quantised base scales that module's input, which the adapter would have to take scaled too"});
  }
}

}  // namespace shardwright
