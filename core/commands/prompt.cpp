#include "commands/prompt.hpp"

#include <fmt/format.h>
#include <utf8.h>

#include <shardwright/config.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "checkpoint/side_files.hpp"
#include "job/adapters.hpp"
#include "model/conventions.hpp"

namespace shardwright {
namespace {

const Tokenizer& registered_tokenizer(const Context& context) {
  if (!context.registry.names<Tokenizer>().empty()) return context.ask<Tokenizer>();
  throw Error("a prompt needs a tokenizer, and this program has registered none",
              {.works = "the command or the Python package, with `tokenizers` installed; or --input FILE, with ids"});
}

StateDict described_only(const StateDict& state) { return {{}, state.config, state.files, {}, {}}; }

/// An adapter's files win over its base's.
StateDict files_with(const Context& context, const Input& base, const Input* adapter) {
  if (adapter == nullptr) return described_only(base.state());
  StateDict files{{}, {}, adapter->state().files, {}, {}};
  context.ask<ModelLibrary>().fill_from_base(files, described_only(base.state()));
  return files;
}

StateDict text_files(const Context& context, const Input& input) {
  if (!input.is_adapter()) return files_with(context, input, input.adapter());
  const Data settings = with_base(context, input);
  const Context own = context.with(settings);
  return files_with(context, Input(own, "base"), &input);
}

/// The model's settings for generation, under the keys that the conventions give.
class GenerationSettings {
 public:
  GenerationSettings(const Registry& registry, const StateDict& model)
      : keys_(Conventions::key(registry, "generation")),
        own_(read_json(model, keys_.text("file"))),
        config_(model.config),
        language_(config_.is_null() ? Data() : language_config(registry, config_)) {}

  /// One id or a list, from the first place that has any.
  std::vector<std::int64_t> tokens(std::string_view which) const {
    for (const Data* table : {&own_, &config_, &language_}) {
      const Data& ids = (*table)[keys_.text(which)];
      if (ids.is_int()) return {ids.as_int()};
      if (!ids.as_list().empty()) return ids.as_ints();
    }
    return {};
  }

  float penalty() const {
    const std::string key = keys_.text("penalty");
    if (const double factor = own_.real(key, 1); factor > 0) return static_cast<float>(factor);
    throw Error(fmt::format("{} must be above 0", key), {.where = own_[key].origin()});
  }

  void note_unapplied(Work& work) const {
    std::vector<std::string> unapplied;
    for (const auto& [key, neutral] : keys_["unapplied"].as_table()) {
      const Data& value = own_[key];
      const bool is_same =
          value.is_number() && neutral.is_number() ? value.as_real() == neutral.as_real() : value == neutral;
      if (!value.is_null() && !is_same) unapplied.push_back(key);
    }
    if (!unapplied.empty()) work.note(fmt::format("not applied, from {}: {}", keys_.text("file"), join(unapplied)));
  }

 private:
  Data keys_;
  Data own_;
  Data config_;
  Data language_;
};

}  // namespace

Prompt::Prompt(const Context& context, const Input& input) : tokenizer_(registered_tokenizer(context)) {
  const Data& text = context.settings["prompt"];
  if (!utf8::is_valid(text.as_text())) throw Error("the prompt is not UTF-8", {.where = text.origin()});
  const StateDict model = text_files(context, input);
  const GenerationSettings generation(context.registry, model);
  if (context.settings.has("generate")) {
    greedy_ = {generation.tokens("end"), generation.penalty()};
    generation.note_unapplied(context.work);
  }
  if (context.processes.is_first()) {
    for (const std::string& name : Conventions::key(context.registry, "tokenizer_files").as_texts()) {
      if (const SideFile* side = model.file(name)) files_[name] = verified_contents(*side);
    }
    ids_ = tokenizer_.encode(files_, text.as_text());
  }
  ids_ = parse_json(context.processes.broadcast(Data(ids_).json()), "the prompt's ids").as_ints();
  if (ids_.empty()) ids_ = generation.tokens("start");
  if (ids_.empty()) {
    throw Error("the prompt has no tokens", {.where = text.origin(),
                                             .cause = "the model names no token to start from",
                                             .works = "a prompt with some text"});
  }
}

void Prompt::tell(const std::vector<std::int64_t>& all, Result& result) const {
  const std::vector<std::int64_t> generated(all.begin() + std::ssize(ids_), all.end());
  const std::vector<std::string> texts = tokenizer_.decode(files_, {all, ids_, generated});
  const std::string& text = texts.at(0);
  result.data.set("text", text);
  // Decoded alone, the first new token may lose its leading space.
  result.data.set("completion", text.starts_with(texts.at(1)) ? text.substr(texts[1].size()) : texts.at(2));
  result.data.set("prompt_ids", ids_);
  result.data.set("generated_ids", generated);
  result.data.set("ended", contains(greedy_.end_tokens, all.back()));
  result.text = text + "\n";
}

}  // namespace shardwright
