// A trainer's profile, from a file in configs/stacks.
#pragma once

#include <filesystem>
#include <shardwright/data.hpp>
#include <string>
#include <vector>

#include "cost/trainer_profile.hpp"

namespace shardwright::cost {

inline constexpr const char* default_trainer = "megatron";

class Trainer {
 public:
  /// `typed` is a shipped name or a path from `base`, then any of the profile's options: `torchtitan+compile`.
  Trainer(const std::string& typed, const std::filesystem::path& base, const std::string& where);

  /// Without the options.
  const std::string& name() const { return name_; }
  /// With them.
  std::string label() const;
  const std::filesystem::path& file() const { return file_; }
  /// What `estimate --calibrate` found, under `time` and `memory`; null for what was never checked.
  const Data& checked() const { return keys_["checked"]; }

  /// The tables under `with` that hold on this GPU, with the typed options and those of `flags` that the profile
  /// has. Later ones win.
  std::vector<std::string> variants(const std::string& gpu, const std::vector<std::string>& flags = {}) const;
  bool sets(const std::string& variant, const Constant& constant) const;
  TrainerProfile profile(const std::vector<std::string>& variants) const;

 private:
  std::filesystem::path file_;
  std::string name_;
  std::vector<std::string> options_;
  Data keys_;
};

}  // namespace shardwright::cost
