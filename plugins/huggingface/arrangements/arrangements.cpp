#include "arrangements.hpp"

#include <shardwright/error.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>
#include <unordered_map>
#include <unordered_set>

#include "regrouping.hpp"
#include "renames.hpp"

namespace shardwright::huggingface {
namespace {

constexpr int deepest_extension = 8;

/// What the conventions say of one model, and of those inside it.
class Customs {
 public:
  Customs(const Registry& registry, const Data& config) : all_(arrangements_in(registry)) {
    bool is_known = add_model(config, {});
    for (const auto& [key, words] : all_["nested"].as_table()) {
      if (config.is_table() && config[key].is_table()) is_known |= add_model(config[key], words.as_texts());
    }
    if (!is_known) add(all_["unknown"], config, {}, 0);
  }

  std::vector<Respelling> renames;
  /// Each with the config that gives its sizes.
  std::vector<std::pair<Data, Data>> fusions;
  Data experts;

 private:
  /// A class has precedence over its model type.
  bool add_model(const Data& config, const std::vector<std::string>& scope) {
    if (!config.is_table()) return false;
    const Data& classes = config["architectures"];
    const bool has_class = scope.empty() && classes.is_list() && !classes.as_list().empty();
    for (const Data& name : {has_class ? classes.as_list().front() : Data(), config["model_type"]}) {
      for (const auto& [key, entry] : all_["types"].as_table()) {
        if (!name.is_text() || (key != name.as_text() && !contains(entry["also"].as_list(), name))) continue;
        add(entry, config, scope, 0);
        return true;
      }
    }
    return false;
  }

  void add(const Data& entry, const Data& config, const std::vector<std::string>& scope, int depth) {
    if (entry.is_null()) return;
    entry.allow_only({"also", "extends", "renames", "fusions", "experts"});
    if (depth > deepest_extension) throw Error("an arrangement extends itself", {.where = entry.origin()});
    if (experts.is_null()) experts = entry["experts"];
    if (entry.has("extends")) add(all_["types"].at(entry.text("extends")), config, scope, depth + 1);
    for (const Data& rename : entry["renames"].as_list()) renames.emplace_back(rename, scope);
    for (const Data& fusion : entry["fusions"].as_list()) fusions.emplace_back(fusion, config);
  }

  const Data& all_;
};

/// Takes the names of one state dict to memory, and back to files.
class Speller {
 public:
  explicit Speller(const std::vector<Respelling>& renames) : renames_(renames), is_found_(renames.size()) {}

  std::string in_memory(const std::string& stored) {
    std::string name = stored;
    for (std::size_t i = 0; i < renames_.size(); ++i) {
      if (!renames_[i].to_memory(name)) continue;
      is_found_[i] = true;
      has_saved_names_ |= !renames_[i].is_optional();
    }
    return name;
  }

  std::string saved(std::string name) const {
    for (std::size_t i = renames_.size(); i-- > 0;) {
      if (is_found_[i] || !renames_[i].is_optional()) renames_[i].to_saved(name);
    }
    return name;
  }

  /// If so, they are a release's or its own code's. Those may be spelt better than save_pretrained would spell them.
  bool has_saved_names() const { return has_saved_names_; }

 private:
  const std::vector<Respelling>& renames_;
  std::vector<bool> is_found_;
  bool has_saved_names_ = false;
};

/// Quantisers leave an expert's projections under their names in memory, even among saved names.
std::string with_saved_projection(const std::string& stored, const std::string& saved) {
  if (stored == saved || saved.find("experts.") == std::string::npos) return stored;
  std::vector<std::string> own = split(stored, '.');
  const std::vector<std::string> words = split(saved, '.');
  const auto is_experts = [](const std::vector<std::string>& all) {
    return all.size() >= 4 && all.end()[-4] == "experts" && is_digits(all.end()[-3]);
  };
  if (!is_experts(own) || !is_experts(words)) return stored;
  own.end()[-2] = words.end()[-2];
  return join(own, ".");
}

}  // namespace

Arrangement arrangement_of(const Registry& registry, const StateDict& state, Form form) {
  const Customs customs(registry, state.config);
  Speller speller(customs.renames);
  std::unordered_set<std::string_view> taken;
  for (const StateDict::Tensor& tensor : state.tensors) taken.insert(tensor.name);
  std::unordered_map<std::string, const std::string*> stored_as;
  Arrangement all;
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (tensor.is_training_state) continue;
    std::string name = speller.in_memory(tensor.name);
    // A tensor that is stored under both spellings is two tensors.
    if (taken.contains(name) || stored_as.contains(name)) name = tensor.name;
    stored_as[name] = &tensor.name;
    all.push_back({name, tensor.dtype, tensor.shape, {whole_view(name, tensor.shape)}});
  }
  regroup_experts(all, customs.experts, state.config, form);
  for (const auto& [fusion, config] : customs.fusions) regroup_fused(all, fusion, config, form);
  if (form == Form::in_memory) return all;
  for (Composite& tensor : all) {
    const auto stored = stored_as.find(tensor.name);
    if (stored != stored_as.end() && form == Form::as_is) {
      tensor.name = *stored->second;
      continue;
    }
    tensor.name = speller.saved(std::move(tensor.name));
    if (stored != stored_as.end() && speller.has_saved_names())
      tensor.name = with_saved_projection(*stored->second, tensor.name);
  }
  return all;
}

}  // namespace shardwright::huggingface
