#include "lifting.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "file_names.hpp"
#include "library_files.hpp"
#include "references.hpp"

namespace shardwright::huggingface {
namespace {

/// Those that travel, and those that would but for an objection.
std::set<std::string> travelling_names(const Checkpoint& checkpoint) {
  std::set<std::string> names;
  for (const SideFile& side : checkpoint.side_files) names.insert(side.name);
  for (const Account::Objection& objection : checkpoint.account.objections) names.insert(objection.name);
  return names;
}

/// A file stays in `folder` if its name is among `held`. An objection moves with its file, so `--drop` settles both.
void move_to_top(Checkpoint& checkpoint, const std::string& folder, const std::set<std::string>& held) {
  const auto moves = [&](const std::string& name) {
    return name.starts_with(folder) && name != folder && !held.contains(name.substr(folder.size()));
  };
  for (SideFile& side : checkpoint.side_files) {
    if (!moves(side.name)) continue;
    checkpoint.account.change(side.name, "moved to the top of the folder, where loaders look for it");
    side.source = path_of(checkpoint, side);
    side.name.erase(0, folder.size());
  }
  for (Account::Objection& objection : checkpoint.account.objections) {
    if (moves(objection.name)) objection.name.erase(0, folder.size());
  }
}

bool has_model_type(const Data& config) { return config.is_table() && config.has("model_type"); }

}  // namespace

void lift_first_module(Checkpoint& checkpoint) {
  const std::string folder = component_to_fill(checkpoint);
  const std::set<std::string> names = travelling_names(checkpoint);
  if (folder.empty() || names.contains(std::string(pipeline_index_name)) ||
      has_model_type(side_config(checkpoint, config_name)) ||
      !has_model_type(side_config(checkpoint, folder + std::string(config_name))))
    return;

  Data::List modules = side_config(checkpoint, modules_name).as_list();
  modules.front().set("path", "");
  const std::string text = Data(std::move(modules)).json(2) + "\n";
  *std::ranges::find(checkpoint.side_files, modules_name, &SideFile::name) = {
      .name = std::string(modules_name), .size_bytes = std::ssize(text), .literal = text};
  checkpoint.account.change(std::string(modules_name),
                            fmt::format("the first module is now the folder itself, not {}", folder));

  // No loader read the top's config or tokenizer for this module, and now one would.
  std::erase_if(checkpoint.side_files, [&](const SideFile& side) {
    const bool goes = is_tokenizer_file(side.name)
                          ? names.contains(folder + "tokenizer_config.json") || names.contains(folder + side.name)
                          : loader_reads(side.name) && names.contains(folder + side.name);
    if (goes) checkpoint.account.leave_out(side.name, fmt::format("the files of {} take its place", folder));
    return goes;
  });
  move_to_top(checkpoint, folder, travelling_names(checkpoint));
}

void lift_tokenizer(Checkpoint& checkpoint) {
  std::set<std::string> names = travelling_names(checkpoint);
  bool is_there = false;
  for (const std::string& name : names) {
    const TokenizerSet set = tokenizer_set_of(name);
    if (set != TokenizerSet::vocabulary && set != TokenizerSet::settings) continue;
    if (!name.starts_with(tokenizer_folder)) return;
    is_there = is_there || is_tokenizer_file(name.substr(tokenizer_folder.size()));
  }
  // A config that was saved with the tokenizer does not describe these weights.
  names.emplace(config_name);
  if (is_there) move_to_top(checkpoint, std::string(tokenizer_folder), names);
}

}  // namespace shardwright::huggingface
