#include "peft_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "paths.hpp"

namespace shardwright::peft {
namespace {

constexpr const char* alpha_key = "lora_alpha";
constexpr const char* whole_config = "--adapter-config FILE, with the adapter_config.json that it was trained by";
constexpr int max_levels = 4;

/// Whether the folder above belongs to the same run.
bool is_part_of_run(const Location& folder, const Location& given) {
  const std::string name = lower(folder.filename().native());
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  return (folder != given && lies_within(folder, given)) || is_digits(name) ||
         std::ranges::any_of(std::array{"step", "iter", "checkpoint", "ckpt", "epoch", "fsdp"}, has);
}

void add_statement(const Location& file, bool is_whole, std::vector<Statement>& statements) {
  if (std::error_code unreadable; !is_regular_file(file, unreadable)) return;
  statements.push_back({file, read_json_file(file), is_whole});
  if (is_whole) statements.back().keys.at("peft_type");
}

bool are_equal(const Data& a, const Data& b) {
  if (a.is_number() && b.is_number()) return a.as_real() == b.as_real();
  if (!a.is_table() || !b.is_table()) return a == b;
  return std::ranges::equal(a.as_table(), b.as_table(), [](const Data::Entry& one, const Data::Entry& other) {
    return one.first == other.first && are_equal(one.second, other.second);
  });
}

/// The value that all give which give one; null if none does.
Data agreed(const std::string& key, const std::vector<Statement>& statements) {
  const Statement* first = nullptr;
  for (const Statement& one : statements) {
    if (!one.keys.has(key) || (key == alpha_key && !states_alpha(one.keys))) continue;
    // verl's record also has a rank of 0 if the run went on from an adapter's folder.
    if (key == "r" && one.keys[key] == Data(0)) continue;
    if (first == nullptr) first = &one;
    if (are_equal(first->keys[key], one.keys[key])) continue;
    throw Error(fmt::format("the run's files disagree on the adapter's `{}`", key),
                {.cause = fmt::format("{} says {}, and {} says {}", first->file.string(), first->keys[key].json(),
                                      one.file.string(), one.keys[key].json()),
                 .works = whole_config});
  }
  return first == nullptr ? Data() : first->keys[key];
}

Data as_number(double value) {
  return value == std::floor(value) && std::abs(value) < 1e15 ? Data(static_cast<std::int64_t>(value)) : Data(value);
}

Data settled_alpha(const OpenModel& model, const Data& given, const std::vector<Statement>& statements) {
  Data stated = agreed(alpha_key, statements);
  if (given.is_null() && stated.is_null()) {
    throw Error(fmt::format("nothing gives the alpha of the LoRA adapter in {}", model.label()),
                {.cause = fmt::format("it scales the update, and is never guessed; {}",
                                      statements.empty()
                                          ? fmt::format("the run has no {} or {}", adapter_config_name, train_meta_name)
                                          : fmt::format("{} has none, or 0", statements.front().file.string())),
                 .works = fmt::format("--adapter-alpha N, for plain LoRA; or {}", whole_config)});
  }
  if (given.is_null()) return stated;
  if (!stated.is_null() && !are_equal(given, stated)) {
    throw Error(fmt::format("--adapter-alpha is {}, and the adapter's files say {}", given.as_real(), stated.json()),
                {.where = stated.origin(), .works = fmt::format("no --adapter-alpha; or {}", whole_config)});
  }
  return as_number(number_within(given, 1e-9, 1e9));
}

/// Whether an update is for a stack of experts, and not for a module's weight.
bool is_for_stack(const Named& a) { return without_wrappers(a.module) != a.module || ends_in(a.module, "experts"); }

/// PEFT takes the names that an expert's own modules once had for their stacks.
bool is_experts_module(const std::string& target) {
  return std::ranges::any_of(std::array{"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"},
                             [&](const char* name) { return ends_in(target, name); });
}

/// A stack's A has the rank once for each expert.
bool has_rank(const Named& a, const Data& rank) {
  const std::int64_t rows = a.tensor->shape[0];
  return is_for_stack(a) && rank.is_int() && rank.as_int() > 0 ? rows % rank.as_int() == 0 : are_equal(rank, rows);
}

/// A config that was found in a folder above may be another run's, and PEFT would pass over the tensors that it lacks.
void require_fit(const Statement& statement, const std::vector<Named>& names) {
  const Data& config = statement.keys;
  if (config["peft_type"] != Data("LORA") || !config["target_parameters"].as_list().empty()) return;
  for (const Named& one : names) {
    if (!one.is_a() || one.tensor->shape.size() < 2) continue;
    const auto is_it = [&](const std::string& target) {
      return is_for_stack(one) ? is_experts_module(target) : ends_in(one.module, target);
    };
    std::string cause;
    if (config["rank_pattern"].as_table().empty() && config.has("r") && !has_rank(one, config["r"]))
      cause = fmt::format("{} has the rank {}, and `r` is {}", one.module, one.tensor->shape[0], config["r"].json());
    // With tied weights PEFT adapts the head unasked.
    if (config["target_modules"].is_list() && config["ensure_weight_tying"] != Data(true) &&
        std::ranges::none_of(config["target_modules"].as_texts(), is_it))
      cause = fmt::format("{} has an update, and is not among the `target_modules`", one.module);
    if (!cause.empty())
      throw Error(fmt::format("{} describes another adapter", statement.file.string()),
                  {.cause = cause, .works = whole_config});
  }
}

/// A config as the tensors imply it.
class Derivation {
 public:
  Derivation(const OpenModel& model, const std::vector<Named>& names, Data stated_rank)
      : model_(model), names_(names), stated_rank_(std::move(stated_rank)), has_base_(holds_base(names)) {
    for (const Named& one : names) {
      if (one.role == Role::update) parts_[one.module][one.part] = &one;
    }
  }

  Data config(double alpha) {
    Data config{{"peft_type", "LORA"}, {"inference_mode", true}};
    std::set<std::string> copied;
    const bool is_live = std::ranges::any_of(names_, [](const Named& one) { return !one.adapter.empty(); });
    for (const Named& one : names_) {
      if (one.role == Role::rows) refuse(fmt::format("which tokens {} is for", one.tensor->name));
      if (one.role == Role::copy) copied.insert(one.module);
      if (!has_base_ && !is_live && is_whole_weight(one)) copied.insert(one.plain.substr(0, one.plain.rfind('.')));
      if (one.role == Role::update) add_update(one, config);
    }
    add_ranks(config, alpha);
    config.set("target_modules", shortened(modules_));
    if (!parameters_.empty()) config.set("target_parameters", Data::List(parameters_.begin(), parameters_.end()));
    if (!copied.empty()) config.set("modules_to_save", Data::List(copied.begin(), copied.end()));
    return config;
  }

 private:
  /// In an adapter's file, a copied module's tensors have their plain names.
  static bool is_whole_weight(const Named& one) {
    return one.role == Role::base && one.plain.ends_with(".weight") && one.saved.ends_with("." + one.plain);
  }

  [[noreturn]] void refuse(const std::string& what) const { ask_for_config(model_, what); }

  void add_update(const Named& one, Data& config) {
    if (one.part == "lora_magnitude_vector") {
      config.set("use_dora", true);
    } else if (one.part == "lora_B" && one.saved.ends_with(".bias")) {
      config.set("lora_bias", true);
    } else if (one.is_a() && one.tensor->shape.size() > 1) {
      add_target(one);
    } else if (!one.is_a() && one.part != "lora_B" && one.part != "lora_embedding_B") {
      refuse(fmt::format("what {} is for", one.tensor->name));
    }
  }

  void add_target(const Named& a) {
    const std::string module = without_wrappers(a.module);
    if (!is_for_stack(a)) {
      modules_.insert(module);
      ranks_[module] = a.tensor->shape[0];
      return;
    }
    // Each wrapper of a stack of experts is for one of its tensors, and has A and B of all the experts side by side.
    const auto& parts = parts_.at(a.module);
    const Shape b = parts.contains("lora_B") ? parts.at("lora_B")->tensor->shape : Shape();
    std::vector<const Named*> fitting = base_below(names_, module);
    std::erase_if(fitting, [&](const Named* stack) {
      const Shape& shape = stack->tensor->shape;
      return shape.size() != 3 || b.size() != 2 || shape[0] == 0 || b[1] % shape[0] != 0 ||
             !std::ranges::is_permutation(Shape{shape[1], shape[2]}, Shape{a.tensor->shape[1], b[0]});
    });
    if (fitting.size() != 1) refuse(fmt::format("which tensor of {} an update is for", module));
    parameters_.insert(fitting.front()->plain);
    ranks_[fitting.front()->plain] = b[1] / fitting.front()->tensor->shape[0];
  }

  bool is_fused_stack(const std::string& path) const {
    return parameters_.contains(path) && ends_in(path, "gate_up_proj");
  }

  /// Those that `r` may be.
  std::set<std::int64_t> plain_ranks() const {
    if (!stated_rank_.is_null()) return {stated_rank_.as_int()};
    std::set<std::int64_t> ranks;
    for (const auto& [path, rank] : ranks_) {
      if (!is_fused_stack(path)) ranks.insert(rank);
    }
    return ranks;
  }

  /// PEFT doubles the rank and the alpha of a stack that it reaches by the names of its two halves.
  bool is_doubled(const std::string& path, std::int64_t rank, const std::set<std::int64_t>& plain) const {
    if (!is_fused_stack(path) || rank % 2 != 0 || (!plain.empty() && !plain.contains(rank / 2))) return false;
    if (plain.size() != 1) refuse(fmt::format("whether PEFT doubled the rank and the alpha of {}", path));
    return true;
  }

  void add_ranks(Data& config, double alpha) const {
    if (ranks_.empty()) return;
    const std::set<std::int64_t> plain = plain_ranks();
    const std::int64_t usual = plain.size() == 1 ? *plain.begin() : ranks_.begin()->second;
    config.set("r", usual);
    Data pattern;
    Data alphas;
    for (const auto& [path, rank] : ranks_) {
      if (is_doubled(path, rank, plain)) {
        alphas.set(path, as_number(2 * alpha));
      } else if (rank == usual) {
        continue;
      }
      // A record with one rank was not made for such an adapter, so its alpha may not be every module's either.
      if (!stated_rank_.is_null() && !alphas.has(path))
        refuse(fmt::format("the alpha of {}, whose rank is {} where the run's files say {}", path, rank, usual));
      pattern.set(path, rank);
    }
    if (!pattern.is_null()) config.set("rank_pattern", std::move(pattern));
    if (!alphas.is_null()) config.set("alpha_pattern", std::move(alphas));
  }

  /// The paths' last names, as people write them, if the base shows that those mean no other module.
  Data::List shortened(const std::set<std::string>& paths) const {
    const auto last_name = [](const std::string& path) { return path.substr(path.rfind('.') + 1); };
    std::set<std::string> ends;
    for (const std::string& path : paths) ends.insert(last_name(path));
    const auto is_passed_over = [&](const Named& one) {
      const std::vector<std::string> words = split(one.plain, '.');
      for (auto word = words.begin(); !one.is_adapters() && word + 1 < words.end(); ++word) {
        if (ends.contains(*word) && !paths.contains(join({words.begin(), word + 1}, "."))) return true;
      }
      return false;
    };
    const std::set<std::string>& chosen = has_base_ && std::ranges::none_of(names_, is_passed_over) ? ends : paths;
    return {chosen.begin(), chosen.end()};
  }

  const OpenModel& model_;
  const std::vector<Named>& names_;
  Data stated_rank_;
  bool has_base_;
  std::map<std::string, std::map<std::string, const Named*>> parts_;
  std::set<std::string> modules_;
  std::set<std::string> parameters_;
  std::map<std::string, std::int64_t> ranks_;
};

}  // namespace

void ask_for_config(const OpenModel& model, const std::string& what) {
  throw Error(fmt::format("the adapter in {} needs its whole config", model.label()),
              {.cause = "the tensors do not show " + what, .works = whole_config});
}

bool states_alpha(const Data& config) { return config.has(alpha_key) && config[alpha_key].as_real() != 0; }

std::vector<Statement> statements_on(const OpenModel& model, const AdapterChoices& choices,
                                     const std::string& adapter) {
  std::vector<Statement> statements;
  if (!choices.config.is_null()) {
    Location file = typed_location(model.registry(), choices.config.as_text());
    if (is_directory(file)) file = file / adapter_config_name;
    Data keys = read_json_file(file);
    const bool is_whole = keys.has("peft_type");
    return {{file, std::move(keys), is_whole}};
  }
  const Checkpoint& checkpoint = model.checkpoint();
  const Location given = weakly_canonical(absolute(model.path()));
  Location folder = weakly_canonical(absolute(checkpoint.folder));
  // PEFT saves the adapter `default` at the top, and any other in a folder of its name.
  const bool is_usual = adapter.empty() || adapter == usual_adapter;
  const bool may_be_at_top = is_usual || adapters_in(checkpoint).size() == 1;
  for (int level = 0; level < max_levels; ++level, folder = folder.parent_path()) {
    const std::size_t before = statements.size();
    if (!is_usual && !contains(adapter, '/')) add_statement(folder / adapter / adapter_config_name, true, statements);
    if (may_be_at_top && statements.size() == before) {
      for (const Location& place : {folder, folder / "lora_adapter", folder / "huggingface"})
        add_statement(place / adapter_config_name, true, statements);
    }
    if (may_be_at_top) add_statement(folder / train_meta_name, false, statements);
    // A folder that was named may be one part of a save, but a file that was named may lie anywhere.
    const bool goes_on = (level == 0 && is_directory(given)) || is_part_of_run(folder, given);
    if (!goes_on || std::ranges::any_of(statements, &Statement::is_whole)) break;
  }
  return statements;
}

Data settled_config(const OpenModel& model, const AdapterChoices& choices, const std::vector<Statement>& statements,
                    const std::vector<Named>& names) {
  for (const char* key : {"peft_type", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "init_lora_weights",
                          "bias", "fan_in_fan_out"})
    agreed(key, statements);
  const Data rank = agreed("r", statements);
  const Data alpha = settled_alpha(model, choices.alpha, statements);
  const auto whole = std::ranges::find_if(statements, &Statement::is_whole);
  if (whole != statements.end()) require_fit(*whole, names);
  Data config = whole != statements.end() ? whole->keys : Derivation(model, names, rank).config(alpha.as_real());
  for (const Statement& one : statements) {
    for (const auto& [key, value] : one.keys.as_table()) {
      if (whole == statements.end() && !config.has(key)) config.set(key, value);
    }
  }
  if (!are_equal(config[alpha_key], alpha)) config.set(alpha_key, alpha);
  return config;
}

}  // namespace shardwright::peft
