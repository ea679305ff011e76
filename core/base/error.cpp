#include <shardwright/error.hpp>

namespace shardwright {
namespace {

std::string compose(std::string text, const Explanation& explanation) {
  if (!explanation.where.empty()) text += "\n  --> " + explanation.where;
  if (!explanation.cause.empty()) text += "\n  cause: " + explanation.cause;
  if (!explanation.works.empty()) text += "\n  works: " + explanation.works;
  return text;
}

}  // namespace

Error::Error(const std::string& what, const Explanation& explanation)
    : std::runtime_error(compose(what, explanation)), headline_(what), explanation_(explanation) {}
Error::~Error() = default;

Cancelled::Cancelled() : Error("interrupted") {}
Cancelled::~Cancelled() = default;
EchoedError::~EchoedError() = default;

}  // namespace shardwright
