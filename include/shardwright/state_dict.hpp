// A model between reading and writing: named tensors whose values are read on demand, its config and its files.
// Each step of a conversion takes one and leaves another, and writes what it did to the account.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <shardwright/account.hpp>
#include <shardwright/format.hpp>
#include <shardwright/source.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// The name of a piece of training state, around its parameter's: "optimizer.state." + "norm.weight" + ".exp_avg".
struct StateKey {
  std::string before;
  std::string parameter;
  std::string after;

  std::string with(const std::string& other_parameter) const { return before + other_parameter + after; }
};

struct StateDict {
  struct Tensor {
    std::string name;
    DType dtype = DType::f32;
    Shape shape;
    /// Null if the model is only a config.
    std::shared_ptr<const Source> source{};
    /// Its place in a trainer's nested state, unless that is among the model's own tensors.
    std::optional<StateEntry> entry{};
    bool is_training_state = false;
    /// Of training state that belongs to one parameter. It follows that parameter through every step.
    std::optional<StateKey> owner{};
  };

  std::vector<Tensor> tensors;
  /// Null if there is none. It is written anew unless `files` still has the config.json that it was read from.
  Data config;
  /// Each has a source or a literal.
  std::vector<SideFile> files;
  Data metadata;
  Account account;

  /// Null if there is none.
  const Tensor* find(std::string_view name) const {
    const auto found = std::ranges::find(tensors, name, &Tensor::name);
    return found == tensors.end() ? nullptr : &*found;
  }

  const SideFile* file(std::string_view name) const {
    const auto found = std::ranges::find(files, name, &SideFile::name);
    return found == files.end() ? nullptr : &*found;
  }
};

}  // namespace shardwright
