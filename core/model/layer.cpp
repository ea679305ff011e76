#include "model/layer.hpp"

#include <shardwright/error.hpp>
#include <shardwright/layer.hpp>

namespace shardwright {
namespace {

/// Notes the dims that a layer's own parameters have.
struct DimNames final : Declaration {
  std::vector<std::vector<std::string>> of_parameters;

  void dim(const std::string& /*name*/, Dim /*dim*/) override {}
  void parameter(const std::string& /*role*/, const std::vector<std::string>& dims) override {
    of_parameters.push_back(dims);
  }
  void keep_precision(const std::string& /*role*/) override {}
  void child(const std::string& /*role*/, const std::string& /*kind*/, Data /*attributes*/, Dims /*dims*/) override {}
  void stack(const std::string& /*role*/, const std::string& /*dim*/, const std::string& /*kind*/,
             Data /*attributes*/) override {}
  void state(const std::string& /*role*/, const std::vector<std::string>& /*dims*/) override {}
  void effect(const std::string& /*role*/, const std::string& /*kind*/) override {}
};

}  // namespace

Layer::~Layer() = default;

Value Layer::forward(Graph& /*graph*/, Value /*input*/) const { throw Error(std::string(no_forward_pass)); }

Example Layer::example(const Pick& pick) const {
  DimNames names;
  try {
    declare({}, names);
  } catch (const Error&) {
    names.of_parameters.clear();
  }
  if (names.of_parameters.empty() || names.of_parameters.front().empty()) {
    throw Error("its attributes cannot be guessed from its parameters", {.works = "override Layer::example"});
  }
  Data sizes;
  for (const auto& dims : names.of_parameters) {
    for (const std::string& dim : dims) sizes.set(dim, pick(2, 9));
  }
  return {{{pick(1, 3), pick(1, 4), sizes[names.of_parameters.front().back()].as_int()}}, sizes};
}

}  // namespace shardwright
