// A naming: the description file of how a trainer or an engine names, fuses and cuts tensors (docs/namings.md).
#pragma once

#include <filesystem>
#include <shardwright/copy_on_write.hpp>
#include <shardwright/registry.hpp>
#include <shardwright/spec.hpp>

#include "checkpoint/namings/mapping.hpp"
#include "checkpoint/namings/view.hpp"
#include "model/description.hpp"
#include "model/reading.hpp"

namespace shardwright {

inline constexpr std::string_view naming_ending = ".naming.toml";

class Naming final : public Extension {
 public:
  static constexpr std::string_view category = "naming";

  explicit Naming(const std::filesystem::path& file);

  /// With all that it extends. Its own mappings come first.
  Data resolved(const Registry& registry, int depth = 0) const;
  /// The tensors of which any one shows that a checkpoint follows it.
  std::vector<std::string> telltales() const { return description_.get()["detect"].as_texts(); }
  /// Reads the file now, and throws if it is no naming.
  void check() const { description_.get(); }

 private:
  Description description_;
};

/// What a naming's expressions can see.
struct Facts {
  Data config{};
  Data arguments{};
  /// By name: a rank's of the stored tensors when reading, and those of the logical ones when writing.
  CopyOnWrite<std::map<std::string, Shape>> shapes{};
  /// Of the tensors that are given: the stored ones when reading, and the logical ones when writing.
  CopyOnWrite<std::vector<std::string>> names{};
  Mesh mesh{};
  /// As torch calls the weights' type.
  std::string dtype{};
  bool writing = false;
  /// The config came from the arguments.
  bool derived = false;
  /// The config is the checkpoint's own, and not a base's.
  bool own = false;
  /// `tied` is false, whatever the config says.
  bool untied = false;
};

/// A naming, applied to one model.
class Convention {
 public:
  using Mapping = shardwright::Mapping;

  /// A stored tensor that a mapping describes.
  struct Match {
    const Mapping* mapping;
    std::string name;
    /// With the numbers of the logical names.
    Captures captures;
    /// The holes that its name leaves out. It has a dim for each.
    std::vector<std::string> stacked;

    /// The dim of the rows.
    std::size_t row_dim() const;
  };

  Convention(const Registry& registry, const Data& name, Facts facts);

  const Registry& registry() const { return *registry_; }

  const std::string& name() const { return name_; }
  const Data& operator[](std::string_view key) const { return description_[key]; }
  const std::vector<Mapping>& mappings() const;
  const Facts& facts() const { return facts_; }
  /// The same naming under other facts.
  Convention with(Facts facts) const;

  /// Text is an expression, also in lists and tables. A table leaves out nulls, and is null if its `when` fails.
  /// `{ each = N, item = ... }` is a list, and N may be a list or a table to go through. `locals` is a table of further
  /// names, such as `shape`.
  Data compute(const Data& source, const Data& locals = {}) const;
  /// An absent condition holds.
  bool holds(const Data& condition, const Data& locals = {}) const;
  /// The keys of a table whose conditions hold.
  std::vector<std::string> reasons(std::string_view table) const;
  bool ignores(const std::string& name) const;
  /// The key of the table in which the config keeps the settings; empty if they lie at its top.
  std::string settings_table() const;

  /// `captures` are a logical name's, and lie in the mapping's scope.
  static Match match_of(const Mapping& mapping, const NamePattern& stored, const Captures& captures);
  std::optional<Match> match(const std::string& stored_name) const;
  /// The logical tensors in a stored one. Throws if its shape is not what the config gives. Reading keeps padding.
  std::vector<View> views(const Match& match, const Shape& shape) const;
  /// The rows of each part, in a tensor that has `total`.
  Shape part_rows(const Match& match, std::int64_t total) const;
  /// The dim that tp cuts, and how; nothing if every rank has it all. `shape` is a rank's when reading.
  std::optional<std::pair<std::size_t, Grain>> cut(const Match& match, const Shape& shape) const;
  /// The shape and values of a tensor that holds none of the model's. One value stands for all.
  std::pair<Shape, std::vector<float>> constant(const Mapping& mapping) const;

 private:
  Data lookup(const std::string& name, bool optional, const Data& asked_by) const;
  Data answer(const std::string& question, const std::string& name, const Data& asked_by) const;
  const Data& configured(const std::string& key) const;
  Data answer_about_tensors(const std::string& question, const std::string& pattern) const;
  Data compute_each(const Data& source, Data locals) const;

  std::string name_;
  Data description_;
  std::vector<NamePattern> ignored_;
  Facts facts_;
  const Registry* registry_;
  mutable std::optional<std::vector<Mapping>> mappings_;
  mutable std::shared_ptr<Reading> reading_;
  mutable std::map<std::string, Data> sizes_;
  mutable int depth_ = 0;
};

}  // namespace shardwright
