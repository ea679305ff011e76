#include "job/adapters.hpp"

#include <fmt/format.h>

#include <shardwright/adapter.hpp>

#include "base/parse.hpp"
#include "base/text.hpp"
#include "formats/side_files.hpp"
#include "model/adapting.hpp"

namespace shardwright {
namespace {

Data adapter_config(const Input& adapter) {
  if (!is_adapter(adapter))
    throw Error(fmt::format("{} is no adapter", adapter.label()),
                {.cause = fmt::format("it has no {}", adapter_config_name)});
  return read_json_file(adapter.checkpoint().folder / adapter_config_name);
}

}  // namespace

bool is_adapter(const Input& input) {
  // A whole model may have been saved with its adapter's files beside it.
  const Checkpoint& checkpoint = input.checkpoint();
  return std::ranges::count(checkpoint.side_files, adapter_config_name, &SideFile::name) > 0 &&
         std::ranges::any_of(checkpoint.tensors,
                             [](const StoredTensor& tensor) { return tensor.name.starts_with("base_model."); });
}

Data with_base(const Context& context, const Input& adapter) {
  Data settings = context.settings;
  if (settings.has("base")) return settings;
  // A split adapter's relative path leads nowhere, and that of the original does.
  if (adapter.checkpoint().plan && settings.has("against")) {
    if (const Input original(context, "against"); is_adapter(original) && !original.checkpoint().plan)
      return with_base(context, original);
  }
  const Data name = adapter_config(adapter)["base_model_name_or_path"];
  if (!name.is_text() || name.as_text().empty())
    throw Error(fmt::format("{} is an adapter, and does not name its base model", adapter.label()),
                {.works = "--base MODEL"});
  Data base{{"name", name}, {"base", adapter.checkpoint().folder.string()}};
  base.set_origin(name.origin());
  settings.set("base", std::move(base));
  return settings;
}

StoredParameters stored_parameters(const Input& input) {
  StoredParameters stored;
  for (std::size_t t = 0; t < input.sources().size(); ++t) {
    const StoredTensor& tensor = input.checkpoint().tensors[t];
    const auto parameter = stored[tensor.name] = std::make_shared<Parameter>();
    parameter->name = tensor.name;
    parameter->dtype = tensor.dtype;
    parameter->source = input.sources()[t];
    for (const std::int64_t size : tensor.shape) parameter->dims.push_back({size});
  }
  return stored;
}

void join_adapter(Model& model, const Registry& registry, const Input& adapter, Joining how) {
  const Data config = adapter_config(adapter);
  Adapter::Tensors tensors;
  for (auto& [name, parameter] : stored_parameters(adapter)) {
    model.added.insert(name);
    tensors.push_back(std::move(parameter));
  }
  adapt(model.root, registry, config, tensors, how == Joining::fold, {});
}

}  // namespace shardwright
