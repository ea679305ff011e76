#include "module_names.hpp"

#include <algorithm>
#include <regex>
#include <set>
#include <shardwright/error.hpp>

namespace shardwright::encodings {
namespace {

/// The matcher recurses, so these bound its stack.
constexpr std::size_t max_expression_length = 4000;
constexpr std::size_t max_path_length = 1000;
constexpr std::string_view special = "\\^$.|?*+()[]{}";

template <class Test>
bool in_any_spelling(const std::string& pattern, const std::string& module, Test test) {
  if (test(module)) return true;
  for (const std::string word : {"language_model", "text_model", "thinker", "llm"}) {
    if (pattern.find(word) == std::string::npos || module.find(word) != std::string::npos) continue;
    const std::size_t dot = module.find('.');
    if (test(word + "." + module)) return true;
    if (dot != std::string::npos && test(std::string(module).insert(dot, "." + word))) return true;
  }
  return false;
}

/// A word that every match holds, if that is plain to see. Looking for it spares most paths the matcher.
std::string required_word(const std::string& expression) {
  std::string longest;
  if (expression.find_first_of("|([{?") != std::string::npos) return longest;
  for (std::size_t at = 0; at < expression.size();) {
    const std::size_t end = std::min(expression.find_first_of(special, at), expression.size());
    const std::size_t size = end - at - (end > at && expression[end] == '*' ? 1 : 0);
    if (size > longest.size()) longest = expression.substr(at, size);
    at = end + (expression[end] == '\\' ? 2 : 1);
  }
  return longest;
}

bool glob_fits(std::string_view glob, std::string_view text) {
  std::size_t g = 0;
  std::size_t star = std::string_view::npos;
  std::size_t resume = 0;
  for (std::size_t t = 0; t < text.size();) {
    if (g < glob.size() && glob[g] == '*') {
      star = g++;
      resume = t;
    } else if (g < glob.size() && (glob[g] == '?' || glob[g] == text[t])) {
      ++g;
      ++t;
    } else if (star == std::string_view::npos) {
      return false;
    } else {
      g = star + 1;
      t = ++resume;
    }
  }
  return glob.find_first_not_of('*', g) == std::string_view::npos;
}

std::string without_weight(const std::string& name) {
  constexpr std::string_view ending = ".weight";
  return name.ends_with(ending) ? name.substr(0, name.size() - ending.size()) : name;
}

/// Whether `words` are whole words of the path, one after another.
bool has_words(const std::string& path, std::string_view words) {
  for (std::size_t at = path.find(words); at != std::string::npos; at = path.find(words, at + 1)) {
    const std::size_t end = at + words.size();
    if ((at == 0 || path[at - 1] == '.' || words.starts_with('.')) &&
        (end == path.size() || path[end] == '.' || words.ends_with('.')))
      return true;
  }
  return false;
}

}  // namespace

struct ModuleNames::Compiled {
  std::regex expression;
  std::string required;
};

const ModuleNames::Compiled& ModuleNames::compiled(const std::string& expression) const {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<const Compiled>& known = compiled_[expression];
  if (known) return *known;
  if (expression.size() > max_expression_length) throw Error("a pattern in the config is too long");
  try {
    // Unlike the default, this matcher never takes exponential time.
    known = std::make_shared<const Compiled>(
        Compiled{std::regex(expression, std::regex::ECMAScript | std::regex_constants::__polynomial),
                 required_word(expression)});
  } catch (const std::regex_error&) {
    throw Error("cannot read the config's pattern `" + expression + "`",
                {.works = "a regular expression with no flags, back-references or look-behind"});
  }
  return *known;
}

bool ModuleNames::is(const std::string& name, const std::string& module) const {
  return name.size() >= module.size() &&
         in_any_spelling(name, module, [&](const std::string& path) { return path == name; });
}

bool ModuleNames::matches(const std::string& expression, const std::string& module) const {
  if (module.size() > max_path_length) throw Error("its name is too long to match against the config's patterns");
  const Compiled& pattern = compiled(expression);
  return in_any_spelling(expression, module, [&](const std::string& path) {
    return path.find(pattern.required) != std::string::npos &&
           std::regex_search(path, pattern.expression, std::regex_constants::match_continuous);
  });
}

bool ModuleNames::fits_glob(const std::string& glob, const std::string& module) const {
  return in_any_spelling(glob, module, [&](const std::string& path) { return glob_fits(glob, path); });
}

/// transformers takes an entry for an expression that fits the path up to a dot, or for the path's end. vLLM and
/// AutoAWQ also find it in the middle, and some writers mean a glob.
bool ModuleNames::is_listed(const std::string& entry, const std::string& module) const {
  if (entry.empty()) return false;
  if (entry.find_first_of("\\^$|?*+([{") == std::string::npos) {
    return in_any_spelling(entry, module,
                           [&](const std::string& path) { return path.ends_with(entry) || has_words(path, entry); });
  }
  if (entry.starts_with('*')) return fits_glob(entry, module) || fits_glob(entry + ".*", module);
  return entry.starts_with("re:") ? matches(entry.substr(3), module) : matches("(?:" + entry + ")(?:\\.|$)", module);
}

bool ModuleNames::is_exempt(const std::string& weight, const Data& config) const {
  const std::string module = without_weight(weight);
  for (const char* key : {"modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"}) {
    for (const Data& entry : config[key].as_list()) {
      if (is_listed(entry.as_text(), module)) return true;
    }
  }
  return false;
}

std::string escaped(const std::string& text) {
  std::string result;
  for (const char c : text) {
    if (special.find(c) != std::string_view::npos) result += '\\';
    result += c;
  }
  return result;
}

Data with_listed(Data config, const std::string& key, const std::vector<std::string>& weights) {
  std::vector<std::string> list = config[key].as_texts();
  std::set<std::string> known(list.begin(), list.end());
  for (const std::string& weight : weights) {
    if (known.insert(without_weight(weight)).second) list.push_back(without_weight(weight));
  }
  if (!weights.empty()) config.set(key, list);
  return config;
}

Data with_unconverted(Data config, const std::vector<std::string>& weights) {
  constexpr const char* usual = "modules_to_not_convert";
  if (config.has("ignored_layers")) {
    config = with_listed(std::move(config), "ignored_layers", weights);
    if (!config.has(usual)) return config;
  }
  // transformers leaves the head plain by itself only if there is no list.
  if (!config.has(usual) && !weights.empty() && !config.flag("lm_head")) config.set(usual, Data::List(1, "lm_head"));
  return with_listed(std::move(config), usual, weights);
}

}  // namespace shardwright::encodings
