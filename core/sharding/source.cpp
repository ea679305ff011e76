#include <shardwright/source.hpp>

namespace shardwright {

Source::~Source() = default;

void Source::expect(const Region& /*region*/, ReadPlan& /*plan*/) const {}
std::vector<std::string> Source::remarks() const { return {}; }

}  // namespace shardwright
