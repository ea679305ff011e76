// The ways in which quantisers' configs name modules.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <shardwright/data.hpp>
#include <string>
#include <vector>

namespace shardwright::encodings {

/// It keeps the expressions that it has compiled. Any thread may ask.
///
/// From a config alone a language model has its usual paths, without the word that a multimodal checkpoint adds to
/// them. So a pattern with such a word is also tried on the paths that would have it.
class ModuleNames {
 public:
  bool is(const std::string& name, const std::string& module) const;
  /// As Python's `re.match`: the expression fits a start of the path.
  bool matches(const std::string& expression, const std::string& module) const;
  /// As Python's `fnmatch`, for `*` and `?`.
  bool fits_glob(const std::string& glob, const std::string& module) const;
  /// Whether `modules_to_not_convert` or `ignored_layers` names the weight's module, or one above it.
  bool is_exempt(const std::string& weight, const Data& config) const;

 private:
  struct Compiled;

  const Compiled& compiled(const std::string& expression) const;
  bool is_listed(const std::string& entry, const std::string& module) const;

  mutable std::mutex mutex_;
  mutable std::map<std::string, std::shared_ptr<const Compiled>> compiled_;
};

/// An expression for this text alone.
std::string escaped(const std::string& text);

/// `config`, with the weights' modules in its list under `key`.
Data with_listed(Data config, const std::string& key, const std::vector<std::string>& weights);
/// The same, for the lists that `is_exempt` reads.
Data with_unconverted(Data config, const std::vector<std::string>& weights);

}  // namespace shardwright::encodings
