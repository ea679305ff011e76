// The exception that reports bad input: what failed, where, why, and what would work.
#pragma once

#include <shardwright/export.hpp>
#include <stdexcept>
#include <string>

namespace shardwright {

/// The lines under an error's first. Empty ones are left out.
struct Explanation {
  std::string where{};
  std::string cause{};
  std::string works{};
};

class SHARDWRIGHT_API Error : public std::runtime_error {
 public:
  explicit Error(const std::string& what, const Explanation& explanation = {});
  ~Error() override;

  /// The first line, which what() joins to the explanation.
  const std::string& headline() const { return headline_; }
  const Explanation& explanation() const { return explanation_; }

 private:
  std::string headline_;
  Explanation explanation_;
};

/// Thrown when the caller asked for the work to stop. No partial output takes the place of a whole one.
class SHARDWRIGHT_API Cancelled final : public Error {
 public:
  Cancelled();
  ~Cancelled() override;
};

/// In a job of several processes, the first throws the Error and the others this, so that it can be shown once.
class SHARDWRIGHT_API EchoedError final : public Error {
 public:
  using Error::Error;
  ~EchoedError() override;
};

}  // namespace shardwright
