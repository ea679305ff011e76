// What `check` and `verify` compare besides values: the files, and the config.
#include <fmt/format.h>

#include <array>
#include <shardwright/config.hpp>
#include <shardwright/error.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/text.hpp>

#include "../extensions.hpp"
#include "adapted.hpp"
#include "completeness.hpp"
#include "config_keys.hpp"
#include "description.hpp"
#include "diagnosis.hpp"
#include "filling.hpp"
#include "likeness.hpp"
#include "tensors.hpp"
#include "tokenizer.hpp"
#include "towers.hpp"
#include "vocabulary_rows.hpp"

namespace shardwright::huggingface {
namespace {

/// They say who wrote a file, or what a call returns by default.
constexpr std::array incidental_keys{"transformers_version", "_name_or_path",       "_from_model_config",
                                     "_commit_hash",         "use_cache",           "_attn_implementation_autoset",
                                     "output_attentions",    "output_hidden_states"};
/// Larger ones are vocabularies, which are compared by their bytes.
constexpr std::int64_t max_compared_json_bytes = 1 << 20;

using Leaves = std::map<std::string, Data>;

Leaves telling_leaves(const Data& config) {
  Leaves leaves;
  for (auto& [path, value] : leaves_of(config)) {
    if (!contains(incidental_keys, last_key(path))) leaves[path] = std::move(value);
  }
  return leaves;
}

bool is_same_value(const Data& a, const Data& b) {
  if (a.is_list() && b.is_list()) return std::ranges::equal(a.as_list(), b.as_list(), is_same_value);
  return a.is_number() && b.is_number() ? a.as_real() == b.as_real() || a.json() == b.json() : a == b;
}

std::vector<std::string> differing_paths(const Leaves& a, const Leaves& b) {
  std::vector<std::string> paths;
  for (const auto& [path, value] : a) {
    if (!b.contains(path) || !is_same_value(value, b.at(path))) paths.push_back(path);
  }
  for (const auto& entry : b) {
    if (!a.contains(entry.first)) paths.push_back(entry.first);
  }
  return paths;
}

bool says_the_same(const StateDict& ours, const StateDict& theirs, const SideFile& side) {
  if (same_bytes(*ours.file(side.name), side)) return true;
  if (!side.name.ends_with(".json") || side.size_bytes > max_compared_json_bytes) return false;
  try {
    return differing_paths(telling_leaves(read_json(ours, side.name)), telling_leaves(read_json(theirs, side.name)))
        .empty();
  } catch (const Error&) {
    return false;
  }
}

/// A layer is handed the config's table of rotary settings as it is, beside the base that was found in it or elsewhere.
std::string plain_spelling(const Data& attributes) {
  std::set<std::string> lines;
  for (const auto& [path, value] : leaves_of(attributes)) {
    const std::string_view key = last_key(path);
    if (value.is_null() || key == "rope_theta" || (key.ends_with("type") && value == Data("default"))) continue;
    const std::string name = key == "rope_type" ? path.substr(0, path.size() - key.size()) + "type" : path;
    lines.insert(name + "=" + (value.is_number() ? Data(value.as_real()) : value).json());
  }
  return join({lines.begin(), lines.end()});
}

/// What a family makes of a config, however its keys are spelt. Nothing if it cannot tell.
std::optional<std::string> mathematics_of(const Registry& registry, const std::string& family, const Data& config) {
  const Data outline = outline_of(registry, family, config);
  if (outline.is_null()) return std::nullopt;
  std::string text;
  for (const auto& [part, attributes] : outline.as_table()) text += part + plain_spelling(attributes);
  return text;
}

class Audit {
 public:
  Audit(const OpenModel& ours, const OpenModel& theirs, bool is_folded, Findings& findings)
      : registry_(ours.registry()),
        ours_(ours),
        theirs_(theirs),
        findings_(findings),

        expected_{{}, theirs.state().config, theirs.state().files, {}, theirs.state().account},
        is_plain_(packed_tensor_in(registry_, ours.state()).empty()),
        has_release_(!theirs.setting("like").is_null()),
        is_repacked_(has_release_ || theirs.setting("output").has("quantise")) {
    if (is_folded && theirs.adapter() != nullptr) take_adapter_files(expected_, theirs.adapter()->state());
  }

  /// Its own alone: the base must not stand in for one that is lost.
  void files() {
    StateDict own = files_of(ours_.checkpoint());
    for (const SideFile& side : expected_.files) {
      // One that cannot be parsed is compared like any file.
      if (side.name == config_name &&
          (own.file(side.name) == nullptr || (!expected_.config.is_null() && !ours_.own_config().is_null())))
        continue;
      // It may be there, and be one that travels only on request.
      if (const auto place = ours_.path() / side.name;
          own.file(side.name) == nullptr && !is_symlink(place) && is_regular_file(place))
        own.files.push_back({.name = side.name, .size_bytes = file_size(place), .source = place});
      if (own.file(side.name) == nullptr) {
        missing(side.name);
      } else if (!says_the_same(own, expected_, side) && !is_outdated(side.name)) {
        findings_.problems.push_back(fmt::format("{}: the file differs", side.name));
      }
    }
    for (const Account::Objection& objection : expected_.account.objections) {
      if (own.file(objection.name) == nullptr && ours_.opened().find(objection.name) == nullptr &&
          std::ranges::count(own.account.objections, objection.name, &Account::Objection::name) == 0)
        missing(objection.name);
    }
    if (!expected_.config.is_null() && own.file(config_name) == nullptr) missing(std::string(config_name));
  }

  void config(const Data& given) {
    if (given.is_null() || expected_.config.is_null()) return;
    const Data own = has_release_ ? unnested(given) : given;
    const Leaves a = telling_leaves(own);
    const Leaves b = telling_leaves(expected_.config);
    std::vector<std::string> paths;
    Data alike = own;
    for (const std::string& path : differing_paths(a, b)) {
      if (!describes_tensors(own, path, value_in(a, path)) && !is_for_loader(path, value_in(b, path))) {
        paths.push_back(path);
        continue;
      }
      findings_.accepted.push_back({fmt::format("{}: {}", config_name, path), "it describes the tensors"});
      if (last_key(path) == "vocab_size" || last_key(path) == "tie_word_embeddings")
        alike = overridden(alike, {{path, value_in(b, path)}});
    }
    if (paths.empty()) return;
    const auto ours = mathematics_of(registry_, ours_.family(), alike);
    const auto theirs = mathematics_of(registry_, theirs_.family(), expected_.config);
    const bool is_known = ours && theirs;
    // Stored arguments give only the keys that the mathematics needs, in their own spelling.
    const bool is_derived = ours_.translation().is_derived || theirs_.translation().is_derived;
    for (const std::string& path : paths) {
      const Data mine = value_in(a, path);
      const Data other = value_in(b, path);
      const std::string name = fmt::format("{}: {}", config_name, path);
      const bool is_one_sided = mine.is_null() || other.is_null();
      const bool is_moved =
          is_one_sided && (mine == other || (mine.is_null() ? has_moved(a, path, other) : has_moved(b, path, mine)));
      // A key that only we have may spell out a default, which only the family can tell.
      const bool is_harmless = is_known ? ours == theirs && (is_derived || is_moved || other.is_null())
                                        : is_moved || (is_derived && is_one_sided);
      if (is_harmless && !contains(split(path, '.'), quantisation_key)) {
        findings_.accepted.push_back({name, "the mathematics is the same"});
      } else {
        findings_.problems.push_back(fmt::format("{} is {}, against {}", name,
                                                 a.contains(path) ? mine.json() : "missing",
                                                 b.contains(path) ? other.json() : "none"));
      }
    }
  }

 private:
  /// A language model that was trained apart answers to that part of a release's config.
  Data unnested(const Data& config) const {
    const std::string key = nesting_key(registry_, config, expected_.config);
    if (key.empty()) return config;
    findings_.accepted.push_back({std::string(config_name), fmt::format("all but its {} is the release's", key)});
    Data inner = config[key];
    if (expected_.config.has("architectures")) inner.set("architectures", expected_.config["architectures"]);
    if (is_tied(registry_, config) != is_tied(registry_, inner))
      inner.set("tie_word_embeddings", is_tied(registry_, config));
    return inner;
  }

  static Data value_in(const Leaves& leaves, const std::string& path) {
    return leaves.contains(path) ? leaves.at(path) : Data();
  }

  /// A naming may add a key for its format's loader, and takes it away again as it reads.
  bool is_for_loader(const std::string& path, const Data& expected) const {
    return contains(split(path, '.'), quantisation_key) && ours_.translation().is_applied &&
           ours_.setting("set")[path].is_null() && value_in(telling_leaves(ours_.state().config), path) == expected;
  }

  /// Versions of transformers keep some keys at the top, and others in a table.
  static bool has_moved(const Leaves& leaves, const std::string& path, const Data& value) {
    if (last_key(path) == "rope_type" && value == Data("default")) return true;
    return std::ranges::any_of(leaves, [&](const auto& leaf) {
      return last_key(leaf.first) == last_key(path) && is_same_value(leaf.second, value) &&
             (leaf.first.find("rope_") != std::string::npos || path.find("rope_") != std::string::npos);
    });
  }

  bool is_outdated(const std::string& file) const {
    return is_repacked_ && contains(quantisation_files(registry_), file);
  }

  void missing(const std::string& name) {
    if (ours_.is_dropped(name)) {
      findings_.accepted.push_back({name, "--drop names it"});
    } else if (is_plain_ && contains(quantisation_files(registry_), name)) {
      findings_.accepted.push_back({name, "it describes a quantisation, and the weights are plain"});
    } else if (is_outdated(name)) {
      findings_.accepted.push_back({name, "it describes another quantisation"});
    } else {
      findings_.problems.push_back(fmt::format("{}: it is missing from {}", name, ours_.label()));
    }
  }

  /// Whether the key says no more than the tensors do, and says it truly.
  bool describes_tensors(const Data& own, const std::string& path, const Data& value) const {
    const std::string_view key = last_key(path);
    const StateDict& state = ours_.state();
    if (contains(split(path, '.'), quantisation_key))
      return (is_repacked_ && !is_plain_) ||
             (value.is_null() && (is_plain_ || value_in(telling_leaves(expected_.config), path).is_null()));
    if (has_release_ && is_prediction_key(registry_, key)) return true;
    if (is_dtype_key(key))
      return value.is_null() || !is_plain_ || value == Data(torch_name(main_dtype(state).value_or(DType::f32)));
    const bool counts_rows = key.ends_with("vocab_size");
    if (!counts_rows && key != "tie_word_embeddings") return false;
    const Vocabulary vocabulary = ours_.vocabulary(state);
    const StateDict::Tensor* table = state.find(vocabulary.table);
    if (table == nullptr || table->shape.empty()) return false;
    if (counts_rows) return is_same_value(value, table->shape.front());
    return is_tied(registry_, own) == (state.find(vocabulary.head) == nullptr) ||
           is_tied(registry_, own) == is_tied(registry_, expected_.config);
  }

  const Registry& registry_;
  const OpenModel& ours_;
  const OpenModel& theirs_;
  Findings& findings_;

  StateDict expected_;
  bool is_plain_;
  bool has_release_;
  /// Our weights were then decoded by our config, so their values have judged what it says of a quantisation.
  bool is_repacked_;
};

class TransformersAuditor final : public Auditor {
 public:
  void require_values(const OpenModel& model) const override { require_gathered(model); }
  void require_base_fit(const OpenModel& model) const override { huggingface::require_base_fit(model); }
  void require_complete(const OpenModel& model) const override { huggingface::require_complete(model); }
  void require_whole_model(const OpenModel& model) const override { huggingface::require_whole_model(model); }

  std::vector<std::string> likely_causes(const std::vector<Mismatch>& mismatches, Work& work) const override {
    return huggingface::likely_causes(mismatches, work);
  }

  /// A row is no padding if the config counts it, or if the tokenizer has an id for it and it holds anything.
  std::int64_t end_of_tokens(const OpenModel& model, const StateDict::Tensor& tensor) const override {
    const std::int64_t rows = tensor.shape.front();
    const std::int64_t configured = configured_rows(model.registry(), model.state().config);
    if (configured == 0 || configured >= rows) return rows;
    StateDict::Tensor counted = tensor;
    counted.shape.front() = std::clamp(token_count(model.opened()), configured, rows);
    return start_of_zero_rows(counted, configured);
  }

  void compare(const OpenModel& ours, const OpenModel& theirs, bool is_folded, Findings& findings) const override {
    if (ours.is_adapter() != theirs.is_adapter()) return;
    try {
      if (is_folded && theirs.adapter() != nullptr) require_rows_for_tokens(theirs, *theirs.adapter());
      if (!ours.checkpoint().provenance && !ours.own_config().is_null() &&
          theirs.setting("names") != Data(stored_names))
        require_towers(theirs);
    } catch (const Error& problem) {
      findings.problems.push_back(fmt::format("{}: {}", problem.headline(), problem.explanation().cause));
    }
    Audit audit(ours, theirs, is_folded, findings);
    // A trainer's own save, or one file, never had the others.
    const bool is_bare =
        ours.checkpoint().provenance && ours.own_config().is_null() && !exists(ours.path() / job_file_name);
    if (is_bare || !is_directory(ours.path())) {
      if (!theirs.state().files.empty())
        ours.work().note(fmt::format("{} is no model's folder, so the other files are not compared", ours.label()));
    } else {
      audit.files();
    }
    audit.config(is_bare ? ours.state().config : ours.own_config());
  }
};

}  // namespace

void add_auditor(Registry& registry) { registry.add<TransformersAuditor>(default_extension); }

}  // namespace shardwright::huggingface
