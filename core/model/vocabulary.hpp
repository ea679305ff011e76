// The tensors that have a row for each token.
#pragma once

#include "model/assembler.hpp"

namespace shardwright {

struct Vocabulary {
  /// Empty if there is none. A head that is tied has a name even where it is not stored.
  std::string table;
  std::string head;
  /// The stored ones, each with the dim that counts tokens: the table, the head, its bias, an extra layer's copies.
  std::map<std::string, std::size_t> tensors;
};

/// Whatever their rows, which need not be as many as the config says. With no family, their names tell.
Vocabulary vocabulary_of(const Registry& registry, const std::string& family, const Data& config,
                         const StoredParameters& stored);

}  // namespace shardwright
