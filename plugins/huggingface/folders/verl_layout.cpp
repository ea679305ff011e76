#include "verl_layout.hpp"

#include <shardwright/files.hpp>

#include "file_names.hpp"
#include "library_files.hpp"
#include "run_names.hpp"

namespace shardwright::huggingface {
namespace {

constexpr const char* actor_folder = "actor";
constexpr const char* export_folder = "huggingface";
constexpr const char* megatron_folder = "dist_ckpt";

bool has_file(const Location& folder, std::string_view name) {
  std::error_code unreadable;
  return is_regular_file(folder / name, unreadable);
}

}  // namespace

Descent verl_descent(const Location& folder, bool is_step) {
  if (is_directory_quietly(folder / actor_folder) &&
      (is_step || is_verl_critic(folder / "critic") || has_file(folder, "data.pt")))
    return {folder / actor_folder};
  const Location model = has_file(folder, "ckpt_contents.json") ? folder / "model" : folder;
  const Location exported = model / export_folder;
  const bool has_shards = is_directory_quietly(model / megatron_folder);
  if (!is_directory_quietly(exported) || (model == folder && !has_shards)) return {};
  if (has_file(exported / "adapter", adapter_config_name))
    return {exported / "adapter", "the adapter that was trained"};
  // Beside an export, the shards may hold only the optimizer's state.
  return {has_shards && !preferred_among(list_folder(exported)) ? model / megatron_folder : exported};
}

Location verl_side_folder(const Location& weights) {
  if (weights.filename() != megatron_folder) return {};
  const Location exported = absolute(weights).parent_path() / export_folder;
  return is_directory_quietly(exported) ? exported : Location();
}

bool is_verl_critic(const Location& folder) {
  return folder.filename() == "critic" && is_directory_quietly(folder) &&
         is_directory_quietly(folder.parent_path() / actor_folder);
}

}  // namespace shardwright::huggingface
