#include "model/quantiser.hpp"

#include <shardwright/error.hpp>

namespace shardwright {

std::vector<std::vector<std::shared_ptr<Parameter>>> quantise(const std::vector<Quantisable>& weights) {
  if (weights.empty()) return {};
  throw Error("cannot quantise");
}

}  // namespace shardwright
