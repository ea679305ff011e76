// Mutators and adapters change a module tree as they like. Comparing its tensors before and after puts that on record.
#pragma once

#include <map>
#include <shardwright/account.hpp>
#include <shardwright/module.hpp>

namespace shardwright {

class TreeWatch {
 public:
  explicit TreeWatch(const Module& root);

  /// Lists the tensors that are new or have other values, and those that are gone.
  void account_for(const Module& root, const std::string& why_changed, const std::string& why_gone,
                   Account& account) const;

 private:
  struct Seen {
    DType dtype;
    Shape shape;
    std::shared_ptr<const Source> source;

    bool operator==(const Seen&) const = default;
  };

  /// As files hold them: a quantised weight is its packed tensors.
  std::map<std::string, Seen> tensors_;
};

}  // namespace shardwright
