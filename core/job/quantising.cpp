#include "job/quantising.hpp"

namespace shardwright {

void quantise_by_scheme(const Context& /*context*/, const Input& /*input*/, StateDict& /*state*/) {
  throw Error("cannot quantise");
}

}  // namespace shardwright
