#include "job/quantising.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "checkpoint/dropping.hpp"
#include "checkpoint/tensors.hpp"
#include "job/arranging.hpp"
#include "job/projections.hpp"
#include "model/encoder.hpp"
#include "model/quantiser.hpp"
#include "model/reading.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

struct FoundScheme {
  /// As the user's spelling is understood.
  std::string name;
  std::string method;
  NamedScheme scheme;
};

/// A user's encoding wins over a shipped one.
FoundScheme find_scheme(const Registry& registry, const Data& given) {
  std::string name = lower(given.as_text());
  std::ranges::replace(name, '_', '-');
  std::vector<std::string> methods = registry.names<Encoding>();
  std::ranges::stable_partition(methods, [&](const std::string& one) { return !registry.is_shipped<Encoding>(one); });
  std::vector<std::string> known;
  for (const std::string& method : methods) {
    auto scheme = call_plugin<Encoding>(registry, method, [&](const Encoding& encoding) {
      std::ranges::copy(encoding.schemes(), std::back_inserter(known));
      return encoding.scheme(name);
    });
    if (scheme) return {name, method, std::move(*scheme)};
  }
  throw Error(fmt::format("no loaded plugin can write the scheme `{}`", given.as_text()),
              {.where = given.origin(), .works = suggest(name, known)});
}

class Quantising {
 public:
  Quantising(const Context& context, const Input& input)
      : context_(context),
        input_(input),
        found_(find_scheme(context.registry, input.setting("output")["quantise"])),
        encoding_(context.registry.get<Encoding>(found_.method)),
        conventions_(conventions_in(context.registry)["quantised"]),
        patterns_(input.setting("output")["keep_plain"].as_texts()) {}

  void apply(StateDict& state) && {
    if (state.config.is_null()) {
      throw Error(fmt::format("{} has no {}", input_.label(), config_name),
                  {.cause = "a loader learns from it that the weights are quantised", .works = "--base MODEL"});
    }
    const std::set<std::string> chosen = choose_and_unstack(state);
    report(chosen);
    list_plain(state, chosen);
    pack(state, chosen);
    describe(state);
  }

 private:
  bool has_stacks(const StateDict& state, Form form) const {
    return std::ranges::any_of(
        context_.ask<ModelLibrary>().arrangement(context_.registry, state, form),
        [](const Composite& tensor) { return tensor.shape.size() == 3 && !tensor.parts.front().place.empty(); });
  }

  /// A scheme packs matrices, so stacks of them are taken apart, unless they would all stay plain.
  std::set<std::string> choose_and_unstack(StateDict& state) {
    if (!has_stacks(state, Form::as_is)) return choose(state);
    StateDict apart = state;
    arrange(context_, apart, Form::one_by_one);
    const auto is_bundled = [&](const std::string& name) { return !bundle_of(name).empty(); };
    const std::string type = model_type_of(context_.registry, language_config(context_.registry, state.config)).json();
    const auto is_among = [&](const char* key) {
      return std::ranges::any_of(conventions_[key].as_list(), [&](const Data& one) { return one.json() == type; });
    };
    if (is_among("always_stacked")) {
      context_.work.note(
          "the experts stay plain, since a scheme packs them one by one, and this type's are loaded in stacks; "
          "--like with a quantised release packs them as that does");
    } else if (std::set<std::string> chosen = choose(apart);
               std::ranges::any_of(chosen, is_bundled) || is_among("always_apart")) {
      if (is_among("served_apart")) context_.work.note(conventions_.text("served_apart_note"));
      state = std::move(apart);
      return chosen;
    }
    // An engine asks for the first expert by name, however they are stored.
    for (const StateDict::Tensor& tensor : apart.tensors) {
      if (is_weight(tensor) && is_bundled(tensor.name)) plain_.insert(tensor.name);
    }
    return choose(state);
  }

  std::set<std::string> choose(const StateDict& state) {
    const std::set<std::string> projections = projections_in(context_, input_, state);
    std::set<std::string> chosen;
    std::vector<std::string> matrices;
    for (const StateDict::Tensor& tensor : state.tensors) {
      if (is_weight(tensor)) matrices.push_back(tensor.name);
      if (is_kept(tensor.name) || !projections.contains(tensor.name)) continue;
      (tensor.shape.back() % found_.scheme.input_multiple == 0 ? chosen : uneven_).insert(tensor.name);
    }
    // An engine loads each of these sets into one tensor, or runs it with one kernel.
    std::vector<std::vector<std::string>> sets = encoding_.fused(matrices);
    std::map<std::string, std::vector<std::string>> bundles;
    for (const std::string& name : projections) bundles[bundle_of(name)].push_back(name);
    bundles.erase("");
    for (auto& entry : bundles) sets.push_back(std::move(entry.second));
    for (const std::vector<std::string>& set : sets) {
      if (std::ranges::all_of(set, [&](const std::string& name) { return chosen.contains(name); })) continue;
      for (const std::string& name : set) {
        if (chosen.erase(name) > 0) partners_.insert(name);
      }
    }
    return chosen;
  }

  bool is_weight(const StateDict::Tensor& tensor) const {
    return tensor.shape.size() == 2 && ends_like_any(conventions_["weights"].as_texts(), tensor.name);
  }

  /// The module whose weights are all quantised or all plain. Empty if it lies in none.
  std::string bundle_of(const std::string& name) const {
    const std::vector<std::string> words = conventions_["together"].as_texts();
    for (const std::string& path : paths_above(name)) {
      if (ends_like_any(words, path)) return path;
    }
    return {};
  }

  /// A pattern may name the weight as for --drop, or be the last words of a module that holds it.
  bool is_kept(const std::string& name) {
    bool is_named = false;
    for (const std::string& pattern : patterns_) {
      const auto ends_so = [&](const std::string& path) { return ends_like(pattern, path); };
      if (!is_dropped(context_.registry, {pattern}, name) && std::ranges::none_of(paths_above(name), ends_so)) continue;
      used_patterns_.insert(pattern);
      is_named = true;
    }
    return is_named;
  }

  void report(const std::set<std::string>& chosen) const {
    for (const std::string& pattern : patterns_) {
      if (used_patterns_.contains(pattern)) continue;
      throw Error(fmt::format("--keep-plain `{}` names no weight", pattern),
                  {.where = input_.setting("output")["keep_plain"].origin(),
                   .works = "the end of a module's path, such as `down_proj` or `layers.0`"});
    }
    const auto some = [](const std::set<std::string>& names) {
      return some_of(fold_numbered({names.begin(), names.end()}));
    };
    const std::string unevenness =
        fmt::format("groups of {} do not divide the inputs of {}", found_.scheme.input_multiple, some(uneven_));
    if (chosen.empty()) {
      throw Error(fmt::format("{} has no weight that `{}` can quantise", input_.label(), found_.name),
                  {.cause = !uneven_.empty() ? unevenness
                                             : "a scheme packs the blocks' linear layers that are stored [out, in], "
                                               "less those that --keep-plain names",
                   .works = uneven_.empty() ? "" : "a scheme with smaller groups, or with one scale for each row"});
    }
    if (!uneven_.empty()) context_.work.note("left plain, since " + unevenness);
    if (!partners_.empty())
      context_.work.note("left plain, since an engine fuses them with weights that stay so: " + some(partners_));
  }

  /// Under their stored names, and those that the library has for them in memory.
  void list_plain(const StateDict& state, const std::set<std::string>& chosen) {
    std::set<std::string> stored;
    for (const StateDict::Tensor& tensor : state.tensors) {
      if (is_weight(tensor) && !chosen.contains(tensor.name)) stored.insert(tensor.name);
    }
    const ModelLibrary& library = context_.ask<ModelLibrary>();
    std::set<std::string> logical;
    for (const Composite& tensor : library.arrangement(context_.registry, state, Form::as_is)) {
      for (const View& part : stored.contains(tensor.name) ? tensor.parts : std::vector<View>())
        logical.insert(part.name);
    }
    for (const Composite& tensor : library.arrangement(context_.registry, state, Form::in_memory)) {
      if (tensor.shape.size() == 2 && logical.contains(tensor.parts.front().name)) plain_.insert(tensor.name);
    }
    plain_.merge(stored);
    // A tied head is not stored, and is a linear layer all the same.
    if (const std::string head = input_.vocabulary(state).head; !head.empty() && state.find(head) == nullptr) {
      plain_.insert(head);
      for (const Data& name : conventions_["tied_heads"].as_list()) plain_.insert(name.as_text());
    }
  }

  void pack(StateDict& state, const std::set<std::string>& chosen) const {
    Encoder encoder(context_.registry, found_.scheme.config);
    const StoredParameters stored = parameters_of(state);
    std::vector<Quantisable> weights;
    for (const std::string& name : chosen) {
      Parameter form = *stored.at(name);
      encoder.choose(form, {"out", "in"});
      if (!form.encoded) throw Error(fmt::format("the scheme `{}` has no packing for {}", found_.name, name));
      weights.push_back({stored.at(name), form.encoded});
      state.account.change(name, "quantised to " + found_.name);
    }
    std::erase_if(state.tensors, [&](const StateDict::Tensor& tensor) { return chosen.contains(tensor.name); });
    for (const auto& tensors : quantise(weights)) {
      for (const auto& tensor : tensors)
        state.tensors.push_back({tensor->name, tensor->dtype, tensor->shape(), tensor->source});
    }
  }

  void describe(StateDict& state) const {
    std::vector<std::string> plain(plain_.begin(), plain_.end());
    std::ranges::sort(plain, natural_less);
    const std::string key = config_key(context_.registry, "quantisation");
    state.config.set(key, call_plugin<Encoding>(context_.registry, found_.method, [&](const Encoding& encoding) {
                       return encoding.exempting(found_.scheme.config, plain);
                     }));
    remove_file(state, config_name);
    const std::string& remark = found_.scheme.remark;
    state.account.change(fmt::format("{}: {}", config_name, key),
                         fmt::format("describes {}{}{}", found_.name, remark.empty() ? "" : ": ", remark));
  }

  const Context& context_;
  const Input& input_;
  FoundScheme found_;
  const Encoding& encoding_;
  Data conventions_;
  std::vector<std::string> patterns_;
  std::set<std::string> used_patterns_;
  /// Projections that stay plain: for their sizes, or for the sake of others.
  std::set<std::string> uneven_;
  std::set<std::string> partners_;
  /// All that the config must call plain.
  std::set<std::string> plain_;
};

}  // namespace

Data config_of_scheme(const Registry& registry, const Data& name) { return find_scheme(registry, name).scheme.config; }

void quantise_by_scheme(const Context& context, const Input& input, StateDict& state) {
  Quantising(context, input).apply(state);
}

}  // namespace shardwright
