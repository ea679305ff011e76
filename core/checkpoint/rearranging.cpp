#include "checkpoint/rearranging.hpp"

namespace shardwright {

void rearrange(StateDict& /*state*/, const Arrangement& /*own*/, const Arrangement& /*wanted*/) {}

}  // namespace shardwright
