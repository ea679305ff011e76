// A model's config, as the loaded families, conventions and encodings read it.
#pragma once

#include <cstddef>
#include <map>
#include <shardwright/data.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

class Registry;
struct StateDict;

inline constexpr std::string_view config_name = "config.json";

/// The config of the language model: the file's own, or in a multimodal one the nested table. Counts that are written
/// as 4096.0 become integers.
SHARDWRIGHT_API Data language_config(const Registry& registry, const Data& config);
/// Whether the config asks for the head to be the embedding table.
SHARDWRIGHT_API bool is_tied(const Registry& registry, const Data& config);
/// The whole config, saying that the head is a tensor of its own and otherwise the same.
SHARDWRIGHT_API Data untied(const Registry& registry, const Data& config);
/// All the loaded `*.conventions.toml`, as one table, but for their [arrangements].
SHARDWRIGHT_API const Data& conventions_in(const Registry& registry);
/// Those, which only the model library reads.
SHARDWRIGHT_API const Data& arrangements_in(const Registry& registry);

/// Whether the last words of a dotted name fit a pattern, as `b.c` and `*.c` fit `a.b.c`.
SHARDWRIGHT_API bool ends_like(std::string_view pattern, std::string_view name);
SHARDWRIGHT_API bool ends_like_any(const std::vector<std::string>& patterns, std::string_view name);

/// The tensors that have a row for each token.
struct Vocabulary {
  /// Empty if there is none. A head that is tied has a name even where it is not stored.
  std::string table;
  std::string head;
  /// The stored ones, each with the dim that counts tokens: the table, the head, its bias, an extra layer's copies.
  std::map<std::string, std::size_t> tensors;
};

/// Whatever their rows, which need not be as many as the config says. With an empty `family`, their names tell.
SHARDWRIGHT_API Vocabulary vocabulary_of(const Registry& registry, const std::string& family, const StateDict& state);

/// Of all that are loaded, sorted.
SHARDWRIGHT_API std::vector<std::string> family_names(const Registry& registry);

/// The names that a family gives a model's tensors, in its order. Empty if it cannot tell.
SHARDWRIGHT_API std::vector<std::string> names_in_family(const Registry& registry, const std::string& family,
                                                         const Data& config);
/// What a family makes of a config: a table with each module's attributes and each parameter's shape. Two configs with
/// equal outlines compute the same. Null if it cannot tell.
SHARDWRIGHT_API Data outline_of(const Registry& registry, const std::string& family, const Data& config);

SHARDWRIGHT_API bool says_quantised(const Registry& registry, const Data& config);
/// The names of the side files that describe a quantisation, and nothing else.
SHARDWRIGHT_API std::vector<std::string> quantisation_files(const Registry& registry);
/// The name of a tensor that holds quantised values, in any encoding. Empty if there is none.
SHARDWRIGHT_API std::string packed_tensor_in(const Registry& registry, const StateDict& state);

}  // namespace shardwright
