// Finding a model by its path, or by its name in the local Hugging Face cache.
#pragma once

#include <filesystem>
#include <shardwright/location.hpp>
#include <string>

namespace shardwright::huggingface {

/// A path that exists wins. `name` may end in `@revision`. Throws with the command that downloads the model.
Location locate_model(const Registry& registry, const std::string& name, const Location& base,
                      const std::string& where);

/// The cache's folder for the repository, such as `models--org--name`, if `folder` lies in one of its snapshots; else
/// empty.
std::filesystem::path repository_around(const std::filesystem::path& folder);

/// The command that fetches a cached snapshot's safetensors; empty for a folder outside the cache.
std::string download_command_for(const Location& snapshot);

}  // namespace shardwright::huggingface
