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

class Work;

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

/// A checkpoint's own files and account, with no tensors and no config yet.
SHARDWRIGHT_API StateDict files_of(const Checkpoint& checkpoint);

/// One of its files, which must hold a table. Null if there is no such file.
SHARDWRIGHT_API Data read_json(const StateDict& state, std::string_view name);
/// Adds the file, or replaces the one of that name.
SHARDWRIGHT_API void write_json(StateDict& state, std::string_view name, const Data& contents);
SHARDWRIGHT_API void remove_file(StateDict& state, std::string_view name);
/// Whether both can be read, and hold the same bytes.
SHARDWRIGHT_API bool same_bytes(const SideFile& a, const SideFile& b);

/// It reads both, up to their first difference. Floats of two widths are compared by value.
SHARDWRIGHT_API bool have_equal_values(const StateDict::Tensor& a, const StateDict::Tensor& b, Work& work);

}  // namespace shardwright
