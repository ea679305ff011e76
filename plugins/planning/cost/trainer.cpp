#include "cost/trainer.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "cost/shipped.hpp"

namespace shardwright::cost {
namespace {

double value_of(const Constant& constant, const Data& value) {
  if (constant.domain == Constant::Domain::toggle) return value.as_bool() ? 1 : 0;
  const double least = constant.name.ends_with("_efficiency") ? 0.001 : 0;
  const double most = constant.domain == Constant::Domain::share ? 1 : 1e6;
  return number_within(value, least, most);
}

void apply(const Data& table, TrainerProfile& profile) {
  for (const Constant& constant : constants()) {
    if (table.has(constant.name)) profile.*constant.value = value_of(constant, table[constant.name]);
  }
}

}  // namespace

Trainer::Trainer(const std::string& typed, const std::filesystem::path& base, const std::string& where)
    : file_(trainer_shelf.find(typed, base)) {
  if (file_.empty()) {
    const std::size_t plus = typed.find('+', typed.rfind('/') + 1);
    file_ = trainer_shelf.locate(typed.substr(0, plus), base, where);
    if (plus != std::string::npos) options_ = split(typed.substr(plus + 1), '+');
  }
  name_ = file_.stem();
  keys_ = trainer_shelf.read(file_);

  std::vector<std::string> known;
  for (const Constant& constant : constants()) known.emplace_back(constant.name);
  std::vector<std::string> offered;
  for (const auto& [variant, table] : keys_["with"].as_table()) {
    table.allow_only(known);
    offered.push_back(variant);
  }
  known.insert(known.end(), {"extends", "with", "checked"});
  keys_.allow_only(known);
  profile(offered);
  for (const std::string& option : options_) {
    if (contains(offered, option)) continue;
    throw Error(fmt::format("the stack `{}` has no option `{}`", name_, option),
                {.where = where, .works = offered.empty() ? "the name alone" : suggest(option, offered)});
  }
}

std::string Trainer::label() const { return options_.empty() ? name_ : name_ + "+" + join(options_, "+"); }

std::vector<std::string> Trainer::variants(const std::string& gpu, const std::vector<std::string>& flags) const {
  std::vector<std::string> holding{gpu};
  for (const auto& [variant, table] : keys_["with"].as_table()) {
    if (contains(options_, variant) || contains(flags, variant)) holding.push_back(variant);
  }
  return holding;
}

bool Trainer::sets(const std::string& variant, const Constant& constant) const {
  return keys_["with"][variant].has(constant.name);
}

TrainerProfile Trainer::profile(const std::vector<std::string>& variants) const {
  TrainerProfile profile;
  apply(keys_, profile);
  for (const std::string& variant : variants) apply(keys_["with"][variant], profile);
  return profile;
}

}  // namespace shardwright::cost
