// State that must not cross a fork, as a data loader's workers make one.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>

namespace shardwright::http {

/// A child gets a new T, and never touches its parent's: those threads are gone, those locks may be held, and those
/// connections are still the parent's.
template <class T>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    if (Owned* owned = owned_; owned != nullptr && owned->process == getpid()) delete owned;
  }

  T& get() const {
    Owned* owned = owned_;
    if (owned != nullptr && owned->process == getpid()) return owned->value;
    auto fresh = std::make_unique<Owned>();
    return owned_.compare_exchange_strong(owned, fresh.get()) ? fresh.release()->value : owned->value;
  }

 private:
  struct Owned {
    pid_t process = getpid();
    T value{};
  };

  mutable std::atomic<Owned*> owned_ = nullptr;
};

}  // namespace shardwright::http
