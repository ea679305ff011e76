#include "model/layer.hpp"

#include <shardwright/error.hpp>
#include <shardwright/layer.hpp>

#include "model/declared.hpp"

namespace shardwright {

Layer::~Layer() = default;

Value Layer::forward(Graph& /*graph*/, Value /*input*/) const { throw Error(std::string(no_forward_pass)); }

std::map<std::string, Layer::StepFunction> Layer::functions() const { return {}; }

Example Layer::example(const Pick& pick) const {
  Declared names;
  try {
    declare({}, names);
  } catch (const Error&) {
    names.parameters.clear();
  }
  if (names.parameters.empty() || names.parameters.front().empty()) {
    throw Error("its attributes cannot be guessed from its parameters", {.works = "override Layer::example"});
  }
  Data sizes;
  for (const auto& dims : names.parameters) {
    for (const std::string& dim : dims) sizes.set(dim, pick(2, 9));
  }
  return {{{pick(1, 3), pick(1, 4), sizes[names.parameters.front().back()].as_int()}}, sizes};
}

}  // namespace shardwright
