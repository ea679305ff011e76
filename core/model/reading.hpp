// A config.json, read as its own library reads it. Families, namings and commands all ask here.
#pragma once

#include <shardwright/config.hpp>
#include <shardwright/registry.hpp>

#include "model/variables.hpp"

namespace shardwright {

/// What a family's names come to for one config, with no weights at hand.
class Reading {
 public:
  /// With an empty `family`, the one that claims the config's model type serves, or else the conventions alone.
  Reading(const Registry& registry, const std::string& family, const Data& config);
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;
  ~Reading() = default;

  /// One of the family's names, or a key of the config with its default. `each.NAME` lists a name for every block.
  Data value(const std::string& name, bool optional);
  /// The keys of one of the family's tables whose conditions hold.
  std::vector<std::string> holding(std::string_view table) { return variables_.holding(description_[table]); }
  const Data& operator[](std::string_view key) const { return description_[key]; }
  /// The file's own table, even if it holds the language model's, with its counts as integers.
  const Data& whole_config() const { return whole_; }

 private:
  Data whole_;
  Data config_;
  Data description_;
  Variables variables_;
};

/// The key under which configs keep `thing`: `type`, `quantisation`, or in that table `method`.
std::string config_key(const Registry& registry, std::string_view thing);

/// By which a family claims the config. Null if it names none.
Data model_type_of(const Registry& registry, const Data& config);

/// The dtype that a config gives its weights.
DType config_dtype(const Registry& registry, const Data& config);

}  // namespace shardwright
