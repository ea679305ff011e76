#include "model/conventions.hpp"

#include <shardwright/tables.hpp>

#include "base/parse.hpp"

namespace shardwright {

Conventions::Conventions(const std::filesystem::path& file) : description_(read_toml_file(file)) {
  arrangements_ = description_["arrangements"];
  if (!arrangements_.is_null()) description_ = without(description_, {"arrangements"});
  description_.allow_only({"keys", "counts", "bodies", "config", "nested", "untied", "vocabulary", "prediction",
                           "towers", "telling_inputs", "assumed_inputs", "unsupported", "keep_precision", "leftovers",
                           "leftovers_if_zero", "harmless", "quantised"});
}

Data conventions_in(const Registry& registry) {
  Data all = Data::Table{};
  for (const std::string& name : registry.names<Conventions>())
    all = overlaid(std::move(all), registry.get<Conventions>(name).description_);
  return all;
}

Data arrangements_in(const Registry& registry) {
  Data all;
  for (const std::string& name : registry.names<Conventions>()) {
    if (const Data& own = registry.get<Conventions>(name).arrangements_; !own.is_null())
      all = overlaid(std::move(all), own);
  }
  return all;
}

const Data& Conventions::key(const Registry& registry, std::string_view thing) {
  static const Data none;
  const Data* found = &none;
  for (const std::string& name : registry.names<Conventions>()) {
    if (const Data& own = registry.get<Conventions>(name).description_["keys"][thing]; !own.is_null()) found = &own;
  }
  return *found;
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
