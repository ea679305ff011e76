#include <shardwright/source.hpp>

namespace shardwright {

Source::~Source() = default;

std::vector<std::string> Source::remarks() const { return {}; }

}  // namespace shardwright
