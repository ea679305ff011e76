// Which entry of a training run's folder is meant when the folder is given as a model.
#pragma once

#include <functional>
#include <shardwright/location.hpp>
#include <string>

namespace shardwright::huggingface {

struct Descent {
  /// Empty if there is none to look in.
  Location entry;
  /// Such as "the latest step"; empty if there was no choice.
  std::string why{};
  /// No other entry may stand in for it if it turns out to hold no checkpoint.
  bool is_binding = false;
};

/// What the loaded formats make of a path.
struct Probes {
  /// As Format::recognise, of the surest.
  std::function<int(const Location&)> sureness;
  /// Whether it can be read, and is only an optimizer's state or the like.
  std::function<bool(const Location&)> holds_no_model;
};

/// `is_step` tells of the folder itself. Throws if several entries could be meant.
Descent descent_from(const Location& folder, bool is_step, const Probes& probes);

bool is_dangling_link(const Location& path);

/// Whether the user may read a file, or look into a folder. Another storage says so only when it is tried.
bool may_read(const Location& path, bool is_folder);

/// Whether the model lies in a step although the folder has files of weights, which are then further parts of it.
bool defers_to_steps(const Location& folder);

/// The subfolder with the main model of a pipeline, if the folder has no model itself; else empty.
Location component_of(const Location& folder);

}  // namespace shardwright::huggingface
