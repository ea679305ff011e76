#include "commands/check/repacking.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "checkpoint/tensors.hpp"
#include "job/projections.hpp"
#include "job/quantising.hpp"
#include "job/storing.hpp"
#include "model/encoded.hpp"
#include "model/reading.hpp"

namespace shardwright {
namespace {

void add_to(StateDict& state, const Parameter& tensor) {
  state.tensors.push_back({tensor.name, tensor.dtype, tensor.shape(), tensor.source});
}

bool is_weight(const Parameter& tensor) { return !tensor.encoded || !tensor.encoded->is_for_activations; }

/// Decoding shows nothing of these.
std::vector<std::shared_ptr<Parameter>> calibrated_in(const Parameter& tensor) {
  std::vector<std::shared_ptr<Parameter>> scales;
  for (std::size_t t = 0; tensor.encoded && t < tensor.encoded->tensors.size(); ++t) {
    if (!is_weight(tensor) || tensor.encoded->packing->tensors[t].is_for_activations)
      scales.push_back(tensor.encoded->tensors[t]);
  }
  return scales;
}

std::string storage_of(const Parameter& tensor) {
  if (!tensor.encoded) return std::string(name_of(tensor.dtype));
  std::vector<std::string> parts;
  for (const auto& packed : tensor.encoded->tensors)
    parts.push_back(fmt::format("{} {}", name_of(packed->dtype), bracketed(packed->shape())));
  return "packed as " + join(parts, " and ");
}

/// Ours may list further weights as plain.
void expect_keys(const std::string& path, const Data& ours, const Data& expected, const std::string& whose,
                 Findings& findings) {
  if (expected.is_table() && ours.is_table()) {
    for (const auto& [key, value] : expected.as_table())
      expect_keys(join_path(path, key), ours[key], value, whose, findings);
    return;
  }
  const auto is_listed = [&](const Data& item) { return item.is_text() && contains(ours.as_list(), item); };
  if (ours == expected || (ours.is_list() && (expected.is_list() || expected.is_null()) &&
                           std::ranges::all_of(expected.as_list(), is_listed)))
    return;
  findings.problems.push_back(
      fmt::format("{}: {} is {}, and {} has {}", config_name, path, ours.json(), whose, expected.json()));
}

/// A loader goes by the config's lists, where we go by the stored shapes. `plain` are those that it could take for
/// packed.
void expect_true_lists(const LogicalTensors& ours, const Data& expected, const std::vector<TensorHeader>& plain,
                       Findings& findings) {
  const auto first = std::ranges::find_if(ours, [](const auto& entry) { return entry.second->encoded != nullptr; });
  if (first == ours.end()) return;
  const Scheme& scheme = *first->second->encoded->scheme;
  const auto packs = [&](const Data& config, const TensorHeader& weight) {
    try {
      return scheme.encoding.packing(weight, config, {}).has_value();
    } catch (const Error&) {
      return true;  // It would, if the sizes allowed.
    }
  };
  for (const auto& [name, tensor] : ours) {
    if (!tensor->encoded || !is_weight(*tensor) || scheme.config == expected) continue;
    if (const TensorHeader weight{name, DType::f32, tensor->encoded->shape};
        packs(expected, weight) && !packs(scheme.config, weight))
      findings.problems.push_back(fmt::format("{}: it is quantised, and the {} calls it plain", name, scheme.key));
  }
  for (const TensorHeader& weight : plain) {
    if (packs(scheme.config, weight))
      findings.problems.push_back(
          fmt::format("{}: it is plain, and the {} calls it quantised", weight.name, scheme.key));
  }
}

class Expectation {
 public:
  Expectation(const Context& context, const Input& ours, const Input& theirs, Findings& findings)
      : context_(context),
        ours_(ours),
        theirs_(theirs),
        findings_(findings),
        config_(language_config(context.registry, ours.config())),
        key_(config_key(context.registry, "quantisation")),
        scheme_name_(context.settings["output"]["quantise"]),
        mine_(logical_tensors(ours.decoded(ours.state(), {}))) {}

  Repacking build() && {
    sides_.ours.config = ours_.config();
    sides_.theirs.config = theirs_.config();
    sides_.dtype = config_dtype(context_.registry, config_);
    for (const auto& [name, tensor] : mine_) {
      for (const auto& scales : calibrated_in(*tensor)) add_to(sides_.ours, *scales);
      if (!is_weight(*tensor)) continue;
      add_to(sides_.ours, *tensor);
      if (tensor->encoded && tensor->encoded->packing->rounding) sides_.quantised[name] = tensor->encoded;
    }
    sides_.theirs.tensors = stored_tensors(theirs_.plain(true));
    if (context_.settings.has("like")) expect_release(Release(context_, theirs_));
    if (!scheme_name_.is_null()) expect_scheme();
    return std::move(sides_);
  }

 private:
  void expect_scheme() {
    const Data expected = config_of_scheme(context_.registry, scheme_name_);
    expect_keys(key_, config_[key_], expected, scheme_name_.as_text(), findings_);
    std::vector<TensorHeader> plain;
    for (const std::string& name : projections_in(context_, ours_, ours_.state()))
      plain.push_back({name, DType::f32, mine_.at(name)->shape()});
    // A tied head is a linear layer too.
    const Vocabulary tokens = ours_.vocabulary(ours_.state());
    const auto head = mine_.find(mine_.contains(tokens.head) ? tokens.head : tokens.table);
    if (!tokens.head.empty() && head != mine_.end() && !head->second->encoded)
      plain.push_back({tokens.head, DType::f32, head->second->shape()});
    expect_true_lists(mine_, expected, plain, findings_);
  }

  void expect_release(const Release& release) {
    release.arrange(sides_.theirs);
    const std::map<std::string, Release::Lack> lacked = release.lacked_by(sides_.theirs);
    const StoredParameters stored = parameters_of(theirs_.state());
    bool takes_predictions = false;
    for (const auto& [name, tensor] : release.tensors()) {
      const Release::Lack lack = lacked.contains(name) ? lacked.at(name) : Release::Lack::none;
      if (lack == Release::Lack::replaced_head) findings_.accepted.push_back({name, reason_for(lack)});
      if (theirs_.is_dropped(name) || lack == Release::Lack::replaced_head) continue;
      expect_storage(*tensor);
      for (const auto& scales : calibrated_in(*tensor)) expect_calibrated(*scales, stored);
      if (lack == Release::Lack::none || !is_weight(*tensor)) continue;
      add_to(sides_.theirs, *tensor);
      if (tensor->encoded) sides_.quantised.erase(name);
      findings_.accepted.push_back({name, reason_for(lack)});
      takes_predictions = takes_predictions || lack == Release::Lack::prediction_layer;
    }
    expect_config(release, takes_predictions);
  }

  /// A trainer's or an engine's format has names and stacks of its own.
  void expect_storage(const Parameter& tensor) {
    const auto mine = mine_.find(tensor.name);
    const bool is_packed_on_request = mine != mine_.end() && mine->second->encoded && !scheme_name_.is_null();
    if (mine == mine_.end() && !ours_.checkpoint().provenance && scheme_name_.is_null()) {
      findings_.problems.push_back(fmt::format("{}: the release has it, and {} does not", tensor.name, ours_.label()));
    } else if (mine != mine_.end() && !is_packed_on_request && storage_of(*mine->second) != storage_of(tensor)) {
      findings_.problems.push_back(fmt::format("{}: it is {}, and in the release {}", tensor.name,
                                               storage_of(*mine->second), storage_of(tensor)));
    }
  }

  void expect_calibrated(const Parameter& scales, const StoredParameters& stored) {
    const auto own = stored.find(scales.name);
    const bool has_own = own != stored.end() && storage_of(*own->second) == storage_of(scales);
    add_to(sides_.theirs, has_own ? *own->second : scales);
    if (!has_own) findings_.accepted.push_back({scales.name, reason_for(Release::Lack::activation_scales)});
  }

  void expect_config(const Release& release, bool takes_predictions) {
    const Registry& registry = context_.registry;
    const Data released = language_config(registry, release.input().config());
    const Data counted = takes_predictions ? released : language_config(registry, theirs_.config());
    const std::vector<std::string> keys = conventions_in(registry)["prediction"]["keys"].as_texts();
    for (const auto& [key, value] : counted.as_table()) {
      if (ends_like_any(keys, key))
        expect_keys(key, config_[key], value, takes_predictions ? "the release" : theirs_.label(), findings_);
    }
    const std::string& head = release.vocabulary().head;
    if (mine_.contains(head) && is_tied(registry, ours_.config()) && !is_tied(registry, release.input().config()))
      findings_.problems.push_back(fmt::format("{}: it ties {}, and the release's does not", config_name, head));
    if (!scheme_name_.is_null() || !released.has(key_)) return;
    expect_keys(key_, config_[key_], released[key_], "the release", findings_);
    std::vector<TensorHeader> further;
    for (const auto& [name, tensor] : mine_) {
      if (!tensor->encoded && tensor->dims.size() > 1 && !release.tensors().contains(name))
        further.push_back({name, DType::f32, tensor->shape()});
    }
    expect_true_lists(mine_, released[key_], ours_.checkpoint().provenance ? std::vector<TensorHeader>() : further,
                      findings_);
  }

  const Context& context_;
  const Input& ours_;
  const Input& theirs_;
  Findings& findings_;
  /// Ours, of the language model, and its key for a quantisation.
  Data config_;
  std::string key_;
  Data scheme_name_;
  LogicalTensors mine_;
  Repacking sides_;
};

}  // namespace

Repacking repacking_of(const Context& context, const Input& ours, const Input& theirs, Findings& findings) {
  return Expectation(context, ours, theirs, findings).build();
}

}  // namespace shardwright
