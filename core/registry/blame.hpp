// Turning whatever a plugin throws into an error that names the plugin.
#pragma once

#include <shardwright/error.hpp>
#include <shardwright/registry.hpp>
#include <string>

#include "registry/ledger.hpp"

namespace shardwright {

/// "layer `linear`, from linear.so"
template <class T>
std::string credit(const Registry& registry, const std::string& name) {
  const std::string& owner = Ledger::of(registry).owner(T::category, name);
  return std::string(T::category) + " `" + name + "`, from " + owner.substr(owner.rfind('/') + 1);
}

/// The message of the exception being handled. Cancellation and lack of memory are nobody's fault, and go on up.
inline std::string current_failure() {
  try {
    throw;
  } catch (const Cancelled&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& problem) {
    return problem.what();
  } catch (...) {
    return "it threw something that is no std::exception";
  }
}

/// Returns `call(extension)`. What the host's own extensions throw needs no label.
template <class T, class Call>
auto call_plugin(const Registry& registry, const std::string& name, Call call) {
  const T& extension = registry.get<T>(name);
  try {
    return call(extension);
  } catch (...) {
    if (Ledger::of(registry).is_builtin(T::category, name)) throw;
    throw Error(credit<T>(registry, name) + ": " + current_failure());
  }
}

}  // namespace shardwright
