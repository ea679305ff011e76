// What keeps exceptions and null pointers from crossing the C API.
#pragma once

#include <shardwright/shardwright.h>

#include <shardwright/error.hpp>
#include <string>

struct sw_error {
  int code;
  std::string message;
};

namespace shardwright::capi {

/// For the exception being handled.
sw_error* current_error() noexcept;

template <class Body>
sw_error* guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return current_error();
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(std::string("`") + name + "` is null");
  return pointer;
}

/// An out-parameter, cleared so that it is null after a failure.
template <class T>
T*& result(T** place, const char* name) {
  return *given(place, name) = nullptr;
}

}  // namespace shardwright::capi
