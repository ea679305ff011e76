// Where plugins put what they offer, and where the host looks it up by name.
#pragma once

#include <memory>
#include <shardwright/layer.hpp>
#include <shardwright/mutator.hpp>
#include <shardwright/pattern.hpp>
#include <string>
#include <type_traits>
#include <vector>

namespace shardwright {

class Ledger;

/// Fill it from one thread; after that any number may read it.
///
/// A user's extension takes the name of a shipped one, which stays as `shipped:NAME` for the shipped code that needs
/// it. Claiming any other taken name throws, naming both plugins.
class SHARDWRIGHT_API Registry {
 public:
  Registry();
  ~Registry();
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;

  /// Registers a format, a family or any other extension, built from `arguments`.
  template <class T, class... Arguments>
  void add(const std::string& name, Arguments&&... arguments) {
    insert(T::category, name, std::make_unique<T>(std::forward<Arguments>(arguments)...));
  }

  /// Registers a layer kind, and the names of its parameters and children that may be cut.
  template <class T>
  Patterns& add_layer(const std::string& kind, std::vector<std::string> parameters) {
    add<T>(kind);
    return open_patterns(kind, std::move(parameters));
  }

  /// Registers a Mutator, which is built anew for each use: from the job's options, if it takes any.
  template <class T>
  void add_mutator(const std::string& name) {
    struct Factory final : MutatorFactory {
      std::unique_ptr<Mutator> create(const Data& options) const override {
        if constexpr (std::is_constructible_v<T, const Data&>) {
          return std::make_unique<T>(options);
        } else {
          options.allow_only({});
          return std::make_unique<T>();
        }
      }
    };
    add<Factory>(name);
  }

  /// A layer kind's table. A plugin may add modes to a kind that was registered before it.
  Patterns& patterns(const std::string& kind);
  const Patterns& patterns(const std::string& kind) const;

  /// Throws for an unknown name, suggesting the nearest. `where` is the place that asked for it.
  template <class T>
  const T& get(const std::string& name, const std::string& where = {}) const {
    return static_cast<const T&>(lookup(T::category, name, where));
  }

  /// Sorted.
  template <class T>
  std::vector<std::string> names() const {
    return names_in(T::category, false);
  }
  /// Also the shipped ones that a user's has replaced.
  template <class T>
  std::vector<std::string> all_names() const {
    return names_in(T::category, true);
  }

  template <class T>
  bool is_shipped(const std::string& name) const {
    return is_shipped_in(T::category, name);
  }
  /// The name by which shipped code reaches what it calls `name`.
  template <class T>
  std::string shipped_name(const std::string& name) const {
    return shipped_name_in(T::category, name);
  }

 private:
  friend class Ledger;

  Patterns& open_patterns(const std::string& kind, std::vector<std::string> parameters);
  void insert(std::string_view category, const std::string& name, std::unique_ptr<Extension> extension);
  const Extension& lookup(std::string_view category, const std::string& name, const std::string& where) const;
  std::vector<std::string> names_in(std::string_view category, bool with_replaced) const;
  bool is_shipped_in(std::string_view category, const std::string& name) const;
  std::string shipped_name_in(std::string_view category, const std::string& name) const;

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright
