#include <shardwright/gradients.hpp>

namespace shardwright {

Gradients gradients_of(const Registry& /*registry*/, const Program& /*program*/) { return {}; }

Data to_data(const Gradients& /*gradients*/) { return {}; }

}  // namespace shardwright
