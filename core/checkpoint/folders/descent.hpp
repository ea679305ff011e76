// Which entry of a training run's folder is meant when the folder is given as a model.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace shardwright {

struct Descent {
  /// Empty if there is none to look in.
  std::filesystem::path entry;
  /// Such as "the latest step"; empty if there was no choice.
  std::string why{};
  /// No other entry may stand in for it if it turns out to hold no checkpoint.
  bool is_binding = false;
};

/// What the loaded formats make of a path.
struct Probes {
  /// As Format::recognise, of the surest.
  std::function<int(const std::filesystem::path&)> sureness;
  /// Whether it can be read, and is only an optimizer's state or the like.
  std::function<bool(const std::filesystem::path&)> holds_no_model;
};

/// `is_step` tells of the folder itself. Throws if several entries could be meant.
Descent descent_from(const std::filesystem::path& folder, bool is_step, const Probes& probes);

bool is_dangling_link(const std::filesystem::path& path);

/// Whether the model lies in a step although the folder has files of weights, which are then further parts of it.
bool defers_to_steps(const std::filesystem::path& folder);

/// The subfolder with the main model of a pipeline, if the folder has no model itself; else empty.
std::filesystem::path component_of(const std::filesystem::path& folder);

}  // namespace shardwright
