#include <fmt/format.h>

#include <shardwright/known_keys.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

constexpr std::size_t max_refused_keys = 64;

bool is_unset(const Data& value) {
  return value.is_null() || value == Data(false) || value == Data("") || value == Data(Data::List{}) ||
         value == Data(Data::Table{});
}

bool is_among(const Data& value, const Data::List& values) {
  return std::ranges::any_of(values, [&](const Data& one) {
    return one.is_text() && value.is_text() ? lower(one.as_text()) == lower(value.as_text()) : one == value;
  });
}

Data table_like(const Data& original, Data::Table entries) {
  Data table = std::move(entries);
  if (!original.origin().empty()) table.set_origin(original.origin());
  return table;
}

void add_once(std::vector<std::string>& lines, const std::string& line) {
  if (!line.empty() && !contains(lines, line)) lines.push_back(line);
}

}  // namespace

/// One pass over a config, which collects what is not understood.
class KnownKeys::Reading {
 public:
  explicit Reading(const Keys& allowed) : allowed_(allowed) {}

  /// Returns the table without the keys that are allowed and not understood.
  Data read(const KnownKeys& known, const Data& table) {
    Data::Table kept;
    for (const auto& [key, value] : table.as_table()) {
      const auto found = known.rules_.find(key);
      const Rule* rule = found == known.rules_.end() ? nullptr : &found->second;
      if (rule != nullptr ? passes(*rule, value) : is_unset(value)) {
        kept.emplace_back(key, rule != nullptr && rule->inner && value.is_table() ? read_below(*rule, value) : value);
      } else if (!contains(allowed_, key)) {
        refuse(key, value, rule);
        kept.emplace_back(key, value);
      }
    }
    return table_like(table, std::move(kept));
  }

  void report(const std::string& usual_works) {
    if (!unknown_.empty()) {
      problems_.push_back(
          fmt::format("unknown {} `{}`", unknown_.size() == 1 ? "key" : "keys", join(unknown_, "`, `")));
      causes_.emplace_back("a key that is not understood may change what the tensors mean");
      works_.push_back(fmt::format("--allow-key {}, if you know that it does not", join(unknown_, " --allow-key ")));
    }
    if (problems_.empty()) return;
    throw Error(
        join(problems_, "; "),
        {.where = where_, .cause = join(causes_, "; "), .works = works_.empty() ? usual_works : join(works_, "; ")});
  }

 private:
  static bool passes(const Rule& rule, const Data& value) {
    switch (rule.kind) {
      case Rule::Kind::any:
        return true;
      case Rule::Kind::only:
        return value.is_null() || is_among(value, rule.values);
      case Rule::Kind::except:
        return !is_among(value, rule.values);
      case Rule::Kind::table:
        return is_unset(value) || value.is_table();
      case Rule::Kind::tables:
        return is_unset(value) || (value.is_table() && std::ranges::all_of(value.as_table(), [](const auto& entry) {
                                     return entry.second.is_table() || entry.second.is_null();
                                   }));
      default:
        return is_unset(value);
    }
  }

  Data read_below(const Rule& rule, const Data& table) {
    if (rule.kind == Rule::Kind::table) return read(*rule.inner, table);
    Data::Table entries;
    for (const auto& [name, inner] : table.as_table()) entries.emplace_back(name, read(*rule.inner, inner));
    return table_like(table, std::move(entries));
  }

  void refuse(const std::string& key, const Data& value, const Rule* rule) {
    if (problems_.size() + unknown_.size() == max_refused_keys) return;
    if (where_.empty()) where_ = value.origin();
    if (rule == nullptr) return add_once(unknown_, key);
    const std::string shown = value.is_table() || value.is_list() ? "" : " = " + value.json();
    add_once(problems_, fmt::format("`{}`{} is not implemented", key, shown));
    const bool lists_values = rule->why.cause.empty() && rule->kind == Rule::Kind::only;
    add_once(causes_,
             lists_values ? fmt::format("`{}` is read as one of {}", key, Data(rule->values).json()) : rule->why.cause);
    add_once(works_, rule->why.works);
  }

  const Keys& allowed_;
  std::string where_;
  std::vector<std::string> unknown_;
  std::vector<std::string> problems_;
  std::vector<std::string> causes_;
  std::vector<std::string> works_;
};

KnownKeys& KnownKeys::add(const Keys& keys, const Rule& rule) {
  for (const std::string& key : keys) rules_.insert_or_assign(key, rule);
  return *this;
}

KnownKeys& KnownKeys::implemented(const Keys& keys) { return add(keys, {}); }
KnownKeys& KnownKeys::harmless(const Keys& keys) { return add(keys, {}); }

KnownKeys& KnownKeys::only(const std::string& key, Data::List values, Explanation why) {
  return add({key}, {Rule::Kind::only, std::move(values), std::move(why)});
}

KnownKeys& KnownKeys::except(const std::string& key, Data::List values, Explanation why) {
  return add({key}, {Rule::Kind::except, std::move(values), std::move(why)});
}

KnownKeys& KnownKeys::refused(const Keys& keys, const Explanation& why) {
  return add(keys, {.kind = Rule::Kind::refused, .why = why});
}

KnownKeys& KnownKeys::table(const std::string& key, KnownKeys inner) {
  return add({key}, {.kind = Rule::Kind::table, .inner = std::make_shared<const KnownKeys>(std::move(inner))});
}

KnownKeys& KnownKeys::tables(const std::string& key, KnownKeys inner) {
  return add({key}, {.kind = Rule::Kind::tables, .inner = std::make_shared<const KnownKeys>(std::move(inner))});
}

void KnownKeys::require(const Data& config, const std::string& works) const {
  const Keys none;
  Reading reading(none);
  reading.read(*this, config);
  reading.report(works);
}

Data KnownKeys::without(const Data& config, const Keys& allowed) const { return Reading(allowed).read(*this, config); }

}  // namespace shardwright
