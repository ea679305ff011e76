// Where a model lies in a checkpoint: under its usual prefix, under none, or inside a larger model.
#pragma once

#include "model/assembler.hpp"

namespace shardwright {

class Prefix {
 public:
  /// `usual` is the prefix in the family's paths, and `first` the paths that its first module may have. A family
  /// inside another lies at `within`, with its prefix or with none, and its paths are below that. It is not looked
  /// for below a word that fits one of `towers`.
  Prefix(std::string usual, const std::vector<std::string>& first, const Assembler& assembler,
         const std::string& within = {}, const std::vector<std::string>& towers = {});

  /// The checkpoint's path for one of the family's.
  std::string locate(const std::string& written) const;

 private:
  bool has_usual(const std::string& path) const;
  std::string without_usual(const std::string& path) const;

  std::string usual_;
  std::string found_;
  const Assembler& assembler_;
};

}  // namespace shardwright
