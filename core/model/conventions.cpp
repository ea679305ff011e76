#include "model/conventions.hpp"

#include <shardwright/tables.hpp>

#include "base/parse.hpp"

namespace shardwright {

Conventions::Conventions(const std::filesystem::path& file) : own_{read_toml_file(file), {}} {
  own_.arrangements = own_.description["arrangements"];
  if (!own_.arrangements.is_null()) own_.description = without(own_.description, {"arrangements"});
  own_.description.allow_only({"keys", "counts", "bodies", "config", "nested", "untied", "vocabulary", "prediction",
                               "towers", "telling_inputs", "assumed_inputs", "unsupported", "keep_precision",
                               "leftovers", "leftovers_if_zero", "harmless", "quantised", "live"});
}

const Conventions::Tables& Conventions::together(const Registry& registry) {
  static const Tables none{Data::Table{}, {}};
  const std::vector<std::string> names = registry.names<Conventions>();
  if (names.empty()) return none;
  const auto& keeper = registry.get<Conventions>(names.front());
  const std::lock_guard lock(keeper.mutex_);
  if (const auto found = keeper.together_.find(names.size()); found != keeper.together_.end()) return found->second;
  Tables all = none;
  for (const std::string& name : names) {
    const Tables& one = registry.get<Conventions>(name).own_;
    all.description = overlaid(std::move(all.description), one.description);
    if (!one.arrangements.is_null()) all.arrangements = overlaid(std::move(all.arrangements), one.arrangements);
  }
  return keeper.together_.emplace(names.size(), std::move(all)).first->second;
}

const Data& conventions_in(const Registry& registry) { return Conventions::together(registry).description; }
const Data& arrangements_in(const Registry& registry) { return Conventions::together(registry).arrangements; }

const Data& Conventions::key(const Registry& registry, std::string_view thing) {
  return conventions_in(registry)["keys"][thing];
}

bool ends_like(std::string_view pattern, std::string_view name) {
  // The first test settles nearly all of a large model's names, and allocates nothing.
  const std::size_t star = pattern.rfind('*');
  return name.ends_with(star == std::string_view::npos ? pattern : pattern.substr(star + 1)) &&
         path_matches(join_path("**", pattern), name);
}

bool ends_like_any(const std::vector<std::string>& patterns, std::string_view name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return ends_like(pattern, name); });
}

}  // namespace shardwright
