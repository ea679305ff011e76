// Keeping a heavy library, such as BLAS or MPI, out of the jobs that do not use it.
//
// The code that needs it is built as NAME.lazy.so, which lies beside the plugin and which the host passes over.
#pragma once

#include <shardwright/export.hpp>
#include <string>

namespace shardwright {

/// Loads NAME.lazy.so for good, from the folder of the library that holds `anchor`. Throws with the loader's reason.
SHARDWRIGHT_API void* lazy_symbol(const void* anchor, const std::string& name, const std::string& symbol);

/// An `extern "C"` function of the calling plugin's NAME.lazy.so.
template <class Function>
static Function& lazy_function(const std::string& name, const std::string& symbol) {
  static const char anchor = 0;
  return *reinterpret_cast<Function*>(lazy_symbol(&anchor, name, symbol));
}

}  // namespace shardwright
