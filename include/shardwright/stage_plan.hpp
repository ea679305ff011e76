// Reads the file that a job's `pipeline.plan` names. The shipped one reads the result of `balance`.
#pragma once

#include <shardwright/data.hpp>
#include <shardwright/extension.hpp>
#include <string_view>

namespace shardwright {

class Registry;

class SHARDWRIGHT_API StagePlanReader : public Extension {
 public:
  static constexpr std::string_view category = "stage plan reader";

  ~StagePlanReader() override;

  /// A job's settings with its `pipeline.plan` turned into `mesh` and `pipeline` keys.
  virtual Data apply(const Registry& registry, const Data& settings) const = 0;
};

}  // namespace shardwright
