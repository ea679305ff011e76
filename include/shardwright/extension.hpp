// The base of everything that a plugin can register.
#pragma once

#include <shardwright/export.hpp>
#include <string_view>

namespace shardwright {

/// Each interface derived from this names its `category`; names are unique within one.
/// The host owns an extension and calls it from any thread, so it must keep no mutable state.
class SHARDWRIGHT_API Extension {
 public:
  virtual ~Extension();
};

}  // namespace shardwright
