// The steps of a conversion, as transformers needs them.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <shardwright/error.hpp>
#include <shardwright/safetensors.hpp>
#include <shardwright/text.hpp>

#include "../arrangements/arrangements.hpp"
#include "../extensions.hpp"
#include "../folders/file_names.hpp"
#include "adapted.hpp"
#include "config_keys.hpp"
#include "description.hpp"
#include "filling.hpp"
#include "likeness.hpp"
#include "nested_state.hpp"
#include "tensors.hpp"
#include "tokenizer.hpp"
#include "towers.hpp"
#include "vocabulary_rows.hpp"
#include "wrappers.hpp"

namespace shardwright::huggingface {
namespace {

/// Weights that travel as a file, such as a prediction layer that no index lists, are not decoded.
void object_to_quantised_files(const Registry& registry, StateDict& state) {
  std::erase_if(state.files, [&](const SideFile& side) {
    if (!side.name.ends_with(".safetensors") || contains(side.name, '/')) return false;
    StateDict inside;
    for (StoredTensor& entry : read_safetensors(side.source).tensors)
      inside.tensors.push_back({std::move(entry.name), entry.dtype, std::move(entry.shape)});
    const std::string packed = packed_tensor_in(registry, inside);
    if (!packed.empty())
      state.account.object(side.name, fmt::format("no index lists it, so its {} would stay quantised", packed),
                           "its tensors in the model's index");
    return !packed.empty();
  });
}

void follow_dtype(const OpenModel& input, StateDict& state) {
  const Data& options = input.settings()["output"];
  const bool requantises = options.has("quantise") || input.settings().has("like");
  if (options.flag("dequantise") || (requantises && packed_tensor_in(input.registry(), state).empty())) {
    forget_quantisation(state, input.registry());
    object_to_quantised_files(input.registry(), state);
  }
  const std::optional<DType> dtype = main_dtype(state);
  const bool is_other = dtype != main_dtype(input.state());
  if (!dtype || (!is_other && !options.has("dtype"))) return;
  // A loader casts all to the config's dtype, also what a mutator was told to leave.
  const auto is_wide = [](const StateDict::Tensor& tensor) {
    return tensor.dtype == DType::f32 && tensor.shape.size() > 1;
  };
  if (input.settings().has("mutator") && !options.has("dtype") && main_dtype(input.state()) == DType::f32 &&
      std::ranges::any_of(state.tensors, is_wide))
    return;
  // Scales keep their dtype, and may well outnumber the plain weights.
  const bool has_scales = options.has("dtype") && says_quantised(input.registry(), state.config);
  describe_dtype(state, has_scales ? parse_dtype(options.text("dtype")).value() : *dtype, is_other);
}

/// A release's config is carried whole, with what it says of how its scales were found.
void note_observers(const OpenModel& release) {
  std::vector<std::string> others;
  for (const auto& [path, value] : leaves_of(release.config())) {
    if (!path.ends_with(".weights.observer") || !value.is_text() || value.as_text().ends_with("minmax")) continue;
    if (!contains(others, value.as_text())) others.push_back(value.as_text());
  }
  if (others.empty()) return;
  release.work().note(
      fmt::format("the config is the release's, and names the observer `{}`; but a weight that is quantised here gets "
                  "its scales from its least and greatest values",
                  join(others, "`, `")));
}

/// The head of an encoder and a decoder need not count the tokens of the first input, so no Vocabulary has it.
std::string decoders_head(const OpenModel& input, const StateDict& state) {
  const std::string family = input.likely_family(state.config);
  const Data outline = family.empty() ? Data() : outline_of(input.registry(), family, state.config);
  for (const char* name : {"lm_head.weight", "proj_out.weight"}) {
    if (state.find(name) != nullptr || outline.has(name)) return name;
  }
  return {};
}

class Transformers final : public ModelLibrary {
 public:
  bool fill_from_base(StateDict& state, const StateDict& base) const override { return fill_gaps(state, base); }

  void set_keys(StateDict& state, const Data& overrides) const override {
    replace_config(state, overridden(state.config, overrides), "as --set says");
  }

  void unwrap(const OpenModel& input, bool requires_state, Checkpoint& checkpoint,
              TrainingState& training) const override {
    take_training_state(checkpoint, training, input.setting("state"), requires_state);
    find_owners(checkpoint, training);
    if (!is_hosts_output(checkpoint)) strip_wrappers(input, checkpoint, training);
  }

  bool strip_outer_model(const OpenModel& input, Checkpoint& checkpoint, TrainingState& training) const override {
    return strip_outer_path(input, checkpoint, training);
  }

  void conform(const OpenModel& input, StateDict& state) const override {
    const Registry& registry = input.registry();
    const Data& overrides = input.setting("set");
    const Data& rows = input.setting("trim_vocab");
    // A Hugging Face folder is carried as it is. Any other config was written before the tensors, or for others.
    const bool is_foreign =
        (input.checkpoint().provenance || input.has_base_config()) && input.setting("names") != Data(stored_names);
    if (input.checkpoint().tensors.empty() || (!is_foreign && rows.is_null() && overrides.is_null())) return;
    if (!rows.is_null()) input.config();
    if (is_foreign) unnest_config(input, state);

    const bool is_readable = input.checkpoint().absent.empty();
    const Vocabulary tokens = input.vocabulary(state);
    if (rows.is_null()) {
      const bool is_bases_vocabulary = input.has_base_config() && !input.translation().knows_tokens;
      trim_padding(
          state, registry,
          {input.translation().padded, is_bases_vocabulary, input.translation().padding_unit, is_readable, overrides});
    } else {
      trim_vocabulary(state, tokens, rows);
    }
    if (state.config.is_null()) return;
    if ((is_foreign && is_readable) || !rows.is_null() || !override_of(overrides, "vocab_size").is_null()) {
      // Fewer rows may also mean that a rank's file is lost, or that the config is another model's.
      const StateDict::Tensor* table = state.find(tokens.table);
      const bool may_shrink = !rows.is_null() || (table != nullptr && !table->shape.empty() &&
                                                  table->shape.front() < configured_rows(registry, state.config) &&
                                                  input.checkpoint().provenance.value_or(Provenance()).doubt.empty() &&
                                                  token_count(state) > 0 && token_count(state) <= table->shape.front());
      count_rows_in_config(state, registry, tokens, may_shrink, overrides);
    }
    if (override_of(overrides, "tie_word_embeddings") == Data(false) && state.find(tokens.table) != nullptr &&
        state.find(tokens.head) == nullptr) {
      throw Error(
          fmt::format("{} cannot be untied", input.label()),
          {.cause = "it stores no head, so a loader would make one up", .works = "no --set tie_word_embeddings"});
    }
    if (!is_foreign) return;
    // A config keeps the class that it was loaded with until the library saves the model. A tied head must still show.
    if (input.has_base_config() || may_be_stale(state.config)) describe_task(state, tokens);
    if (input.translation().is_applied && is_readable && is_tied(registry, state.config))
      settle_tie(state, registry, tokens, HeadCopy::drop, overrides, input.work());
    if (!packed_tensor_in(registry, state).empty()) return;
    // A trainer's own folder may also keep the quantisation of the model that it loaded.
    forget_quantisation(state, registry);
    const bool is_set = !override_of(overrides, "dtype").is_null() || !override_of(overrides, "torch_dtype").is_null();
    if (const auto dtype = main_dtype(state); dtype && !is_set) describe_dtype(state, *dtype, false);
  }

  void fit_to_adapter(const OpenModel& base, const Training& training, StateDict& state) const override {
    if (state.tensors.empty() || std::ranges::all_of(training.tensors, is_in_block, &TrainedTensor::name)) return;
    adopt_task(base, training, state);
    adopt_vocabulary(base, training, state);
  }

  void settle_copies(const OpenModel& input, Form form, StateDict& state) const override {
    if (state.config.is_null()) return;
    const Registry& registry = input.registry();
    Vocabulary tokens = input.vocabulary(state);
    const bool is_head_tied = is_tied(registry, state.config);
    if (is_head_tied && tokens.head.empty()) tokens.head = decoders_head(input, state);
    if (form == Form::in_memory) return add_copies(state, tokens, is_head_tied);
    if (is_head_tied) settle_tie(state, registry, tokens, HeadCopy::drop, input.setting("set"), input.work());
    drop_copies(state, tokens, input.work());
  }

  void describe(const OpenModel& input, HeadCopy copy, StateDict& output) const override {
    if (const OpenModel* adapter = input.adapter()) {
      require_rows_for_tokens(input, *adapter);
      take_adapter_files(output, adapter->state());
    }
    follow_dtype(input, output);
    if (!output.config.is_null() && is_tied(input.registry(), output.config) && input.checkpoint().absent.empty())
      settle_tie(output, input.registry(), input.vocabulary(output), copy, input.settings()["set"], input.work());
  }

  void describe_like(const OpenModel& release, bool takes_predictions, StateDict& output) const override {
    huggingface::describe_like(release, takes_predictions, output);
    note_observers(release);
  }

  Arrangement arrangement(const Registry& registry, const StateDict& state, Form form) const override {
    return arrangement_of(registry, state, form);
  }

  /// Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
  double scaled_frequency(double frequency, const Data& scaling) const override {
    const double slowed = frequency / scaling.real("factor", 1);
    if (scaling.text("rope_type") != "llama3") return slowed;
    const double turns = scaling.at("original_max_position_embeddings").as_real() * frequency / (2 * std::numbers::pi);
    const double low = scaling.at("low_freq_factor").as_real();
    const double high = scaling.at("high_freq_factor").as_real();
    if (turns <= low || turns >= high) return turns <= low ? slowed : frequency;
    return std::lerp(slowed, frequency, (turns - low) / (high - low));
  }

  std::string format() const override { return format_name; }

  std::vector<std::string> missing_from(const std::vector<SideFile>& files) const override {
    std::vector<std::string> missing;
    if (std::ranges::count(files, config_name, &SideFile::name) == 0) missing.emplace_back(config_name);
    if (std::ranges::none_of(files, is_tokenizer_file, &SideFile::name)) missing.emplace_back("tokenizer");
    return missing;
  }
};

}  // namespace

void add_library(Registry& registry) { registry.add<Transformers>(default_extension); }

}  // namespace shardwright::huggingface
