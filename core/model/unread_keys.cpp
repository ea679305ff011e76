#include "model/unread_keys.hpp"

#include <set>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "model/composition.hpp"
#include "model/conventions.hpp"
#include "model/variables.hpp"

namespace shardwright {
namespace {

/// Follows a family's expressions through its definitions, down every branch.
class KeysRead {
 public:
  explicit KeysRead(const Data& description) : definitions_(description["config"]) {
    add_block(description["model"]);
    for (const auto& [name, block] : description["blocks"].as_table()) add_block(block);
    for (const auto& [name, input] : description["inputs"].as_table()) add_tensor(input);
    follow_definitions();
    for (const std::string& key : keys_) computed_with_.set(key, true);
    add(description["unsupported"], {});
    follow_definitions();
  }

  bool contains(const std::string& key) const { return keys_.contains(key); }
  /// A table that is true for each key but those that are read only to refuse them.
  const Data& computed_with() const { return computed_with_; }

 private:
  void follow_definitions() {
    while (!waiting_.empty()) {
      const std::string name = std::move(waiting_.back());
      waiting_.pop_back();
      add(definitions_[name], name);
    }
  }

  void add_block(const Data& block) {
    for (const char* steps : {"before", "steps", "after"}) {
      for (const Data& step : block[steps].as_list()) add(parse_step(step).expression, {});
    }
    add(block["instead"], {});
    for (const char* ends : {"inputs", "outputs"}) {
      for (const Data& choice : block[ends].as_list()) add(choice, {});
    }
    for (const auto& [role, parameter] : block["parameters"].as_table()) add_tensor(parameter);
    for (const auto& [name, dim] : block["dims"].as_table()) {
      add(without(dim, {"noun"}), {});
      for (const Data& part : dim["fused"].as_list()) add(part, {});
    }
    for (const auto& [role, module] : block["modules"].as_table()) {
      Data composition = Data::Table{};
      const Data computed = without(module, {"kind", "path", "names", "mode", "like"});
      for (const auto& [key, value] : computed.as_table()) {
        // As text, it is an attribute that happens to have such a name.
        if (shardwright::contains(composition_keys(), key) && (value.is_list() || value.is_table())) {
          composition.set(key, value);
        } else {
          add(value, {});
        }
      }
      add_block(composition);
    }
  }

  /// An input or a bare parameter.
  void add_tensor(const Data& entry) {
    add(without(entry, {"path"}), {});
    for (const Data& size : entry["shape"].as_list()) add(size, {});
  }

  void add(const Data& source, const std::string& within) {
    if (source.is_text()) add(parse_expression(source), within);
    if (!source.is_table()) return;
    for (const auto& [key, value] : source.as_table()) add(value, within);
  }

  void add(const Expression& expression, const std::string& within) {
    for (const Expression& operand : expression.operands) add(operand, within);
    if (expression.kind != Expression::Kind::name) return;
    const std::string name = split(expression.text, '.').front();
    if (name == within || !definitions_.has(name)) {
      keys_.insert(name);
    } else if (followed_.insert(name).second) {
      waiting_.push_back(name);
    }
  }

  const Data& definitions_;
  std::set<std::string> keys_;
  Data computed_with_ = Data::Table{};
  std::set<std::string> followed_;
  std::vector<std::string> waiting_;
};

bool asks_for_nothing(const Data& value) {
  return value.is_null() || (value.is_list() && value.as_list().empty()) ||
         (value.is_table() && value.as_table().empty());
}

}  // namespace

std::vector<std::string> unread_keys(const Data& description, const Data& config) {
  const KeysRead read(description);
  const Data& harmless = description["harmless"];
  Data with_value = config;
  with_value.set("reads", read.computed_with());
  std::vector<std::string> keys;
  for (const auto& [key, value] : config.as_table()) {
    if (key == nested_key || asks_for_nothing(value)) continue;
    with_value.set("value", value);
    const auto holds = [&](const Data& condition) { return Variables(description, with_value).holds(condition); };
    const auto fits = [&, &name = key](const Data::Entry& entry) {
      return ends_like(entry.first, name) && holds(entry.second);
    };
    // An entry for the very key has the last word, since a family may read a key only in part.
    if (harmless.has(key) ? !holds(harmless[key])
                          : !read.contains(key) && std::ranges::none_of(harmless.as_table(), fits))
      keys.push_back(key);
  }
  return keys;
}

}  // namespace shardwright
