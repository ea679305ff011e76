// The keys of a small config that its reader understands, so that no other setting is ignored.
//
//   KnownKeys().implemented({"group_size"}).harmless({"dataset"}).only("bits", {4, 8}).refused({"rotation"})
#pragma once

#include <map>
#include <memory>
#include <shardwright/data.hpp>
#include <shardwright/error.hpp>
#include <string>
#include <vector>

namespace shardwright {

/// A key that is not listed may only be null, false or empty. What is said last of a key holds.
class SHARDWRIGHT_API KnownKeys {
 public:
  using Keys = std::vector<std::string>;

  /// The reader acts on any value of these.
  KnownKeys& implemented(const Keys& keys);
  /// No value of these changes the result: notes on provenance or calibration, and what the tensors show anyway.
  KnownKeys& harmless(const Keys& keys);
  /// The key may be null or one of `values`. Text matches in any letter case.
  KnownKeys& only(const std::string& key, Data::List values, Explanation why = {});
  /// The key may be anything but one of `values`.
  KnownKeys& except(const std::string& key, Data::List values, Explanation why = {});
  /// These are known to change the result, and may only be null, false or empty.
  KnownKeys& refused(const Keys& keys, const Explanation& why = {});
  /// The key holds a table, which has keys of its own.
  KnownKeys& table(const std::string& key, KnownKeys inner);
  /// The key holds tables of one kind, under any names.
  KnownKeys& tables(const std::string& key, KnownKeys inner);

  /// Throws, naming every key of `config` that is not understood. `works` serves if no key has a remedy of its own.
  void require(const Data& config, const std::string& works = {}) const;
  /// `config` without those of the `allowed` keys, at any depth, that `require` would name.
  Data without(const Data& config, const Keys& allowed) const;

 private:
  struct Rule {
    enum class Kind { any, only, except, refused, table, tables };

    Kind kind = Kind::any;
    Data::List values{};
    Explanation why{};
    std::shared_ptr<const KnownKeys> inner{};
  };
  class Reading;

  KnownKeys& add(const Keys& keys, const Rule& rule);

  std::map<std::string, Rule> rules_;
};

}  // namespace shardwright
