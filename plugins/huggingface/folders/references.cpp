#include "references.hpp"

#include <fmt/format.h>

#include <array>
#include <climits>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "file_names.hpp"
#include "run_names.hpp"

namespace shardwright::huggingface {
namespace fs = std::filesystem;
namespace {

constexpr std::int64_t max_naming_file_bytes = 16 << 20;

bool is_small_file(const Location& path) {
  std::error_code absent;
  return is_regular_file(path, absent) && file_size(path) <= max_naming_file_bytes;
}

/// `./2_Dense/` as `2_Dense`. Nothing for a path that is hidden or leads out.
std::optional<std::string> plain_name(std::string_view text) {
  if (text.size() >= PATH_MAX || text.starts_with('/') || contains(text, '\0')) return std::nullopt;
  std::vector<std::string> steps = split(text, '/');
  std::erase_if(steps, [](const std::string& step) { return step.empty() || step == "."; });
  if (std::ranges::any_of(steps, [](const std::string& step) { return step.starts_with('.'); })) return std::nullopt;
  return join(steps, "/");
}

/// Keys that say where a model came from, or whose values are words of the model's own.
bool names_no_part(const std::string& key) {
  const bool is_history = name_fits(key, {"_name_or_path", "name_or_path", "base_model_name_or_path", "resume*",
                                          "output_dir", "cache_dir", "log*_dir", "report_to"});
  const bool is_data = name_fits(key, {"train*", "eval*", "valid*", "test*", "*dataset*", "data", "data_*"});
  const bool is_word = name_fits(key, {"*_type", "*_types", "*_token", "*_tokens", "added_tokens_decoder", "id2label",
                                       "*_modules", "modules_to_*", "transformers_weights"});
  return is_history || is_data || is_word;
}

/// The config of a training run names its data.
bool is_models_config(const std::string& name, bool is_whole_folder) {
  if (loader_reads(name)) return name_fits(name, {"*config*.json", "*_path.json"});
  return is_whole_folder && name_fits(name, {"*_config.json"}) &&
         !name_fits(name, {"*train*", "*run_*", "*eval*", "*data*", "*sweep*", "*wandb*", "*job*", "exp*", "*sft*"});
}

class ReferenceFinder {
 public:
  explicit ReferenceFinder(Location folder) : folder_(std::move(folder)) {}

  References find(bool is_whole_folder) {
    const std::vector<Location> paths = list_folder(folder_);
    side_by_side(folder_, paths.size(), [&](std::size_t p, const AwaitTurn& await_turn) {
      const std::string name = paths[p].filename();
      const Data config = is_models_config(name, is_whole_folder) ? config_if_readable(paths[p]) : Data();
      await_turn();
      if (name_fits(name, {"*tokenizer", "tokenizer_[0-9]", "additional_chat_templates", "custom_generate"}))
        found_.by_convention.insert(name);
      add_values(config);
    });
    if (has("alphabet.json")) found_.names.insert("language_model");
    add_modules();
    if (is_whole_folder) add_components();
    while (!unread_code_.empty()) {
      const std::string name = std::move(unread_code_.back());
      unread_code_.pop_back();
      read_code(name);
    }
    std::erase_if(found_.by_convention,
                  [&](const std::string& name) { return !found_.names.insert(name).second || found_.has_below(name); });
    return std::move(found_);
  }

 private:
  bool has(const std::string& name) const {
    std::error_code absent;
    return !name.empty() && (is_symlink(folder_ / name, absent) || exists(folder_ / name, absent));
  }

  /// A part that a list of parts names.
  void add_part(const std::string& text, std::string_view list) {
    if (const auto name = plain_name(text)) {
      found_.names.insert(*name);
    } else {
      found_.objections.push_back({text,
                                   fmt::format("{} names it, and it is hidden or outside the model's folder", list),
                                   fmt::format("copy it to a subfolder, and put that one's name in {}", list)});
    }
  }

  /// A text that may or may not be meant as a path.
  void add_mention(std::string_view text) {
    const auto name = plain_name(text);
    if (!name || !has(*name)) return;
    std::error_code absent;
    if (is_regular_file(folder_ / *name, absent) || !is_working_folder(folder_ / *name)) found_.names.insert(*name);
  }

  void add_values(const Data& value, bool is_class = false) {
    if (value.is_text()) is_class ? add_class(value.as_text()) : add_mention(value.as_text());
    if (value.is_list()) {
      for (const Data& item : value.as_list()) add_values(item, is_class);
    }
    if (!value.is_table()) return;
    for (const auto& [key, item] : value.as_table()) {
      if (!names_no_part(key)) add_values(item, is_class || key == "auto_map" || key == "impl");
    }
  }

  /// sentence-transformers lists its modules, and a router its routes.
  void add_modules() {
    if (const Data modules = config_if_readable(folder_ / modules_name); modules.is_list()) {
      for (const Data& module : modules.as_list()) {
        if (!module.is_table()) continue;
        if (module["path"].is_text()) add_part(module["path"].as_text(), modules_name);
        add_values(module["type"], true);
      }
    }
    if (const Data router = config_if_readable(folder_ / "router_config.json");
        router.is_table() && router["types"].is_table()) {
      for (const auto& route : router["types"].as_table()) add_part(route.first, "router_config.json");
    }
  }

  void add_components() {
    const Data index = config_if_readable(folder_ / pipeline_index_name);
    if (!index.is_table()) return;
    for (const auto& [key, value] : index.as_table()) {
      if (value.is_list() && !key.starts_with('_')) add_part(key, pipeline_index_name);
    }
  }

  /// `modeling_x.XModel`, or `org/repo--modeling_x.XModel`.
  void add_class(std::string_view text) {
    if (const std::size_t at = text.find("--"); at != std::string_view::npos) text.remove_prefix(at + 2);
    add_module({}, std::string(text.substr(0, text.rfind('.'))));
  }

  /// A Python module with the packages above it, as seen from the folder `from`. Each leading dot but one goes up.
  void add_module(fs::path from, const std::string& dotted) {
    const std::size_t dots = std::min(dotted.find_first_not_of('.'), dotted.size());
    for (std::size_t up = 1; up < dots; ++up) from = from.parent_path();
    for (const std::string& word : split(std::string_view(dotted).substr(dots), '.')) {
      from /= word;
      add_code(from.native() + ".py");
      add_code(from / "__init__.py");
    }
  }

  void add_code(const std::string& text) {
    const auto name = plain_name(text);
    if (!name || !has(*name) || !code_.insert(*name).second) return;
    found_.names.insert(*name);
    unread_code_.push_back(*name);
    // A package keeps its kernels and tables beside its code.
    if (contains(*name, '/')) add_mention(name->substr(0, name->find('/')));
  }

  void read_code(const std::string& name) {
    if (!is_small_file(folder_ / name)) return;
    std::string text;
    try {
      text = read_bytes(folder_ / name, 0, file_size(folder_ / name));
    } catch (const Error&) {
      return;  // Carrying it will say why.
    }
    for (std::string& line : split(text, '\n')) {
      add_imports(fs::path(name).parent_path(), line);
      // "images" is a folder only where paths are at hand.
      const std::string lowered = lower(line);
      const auto is_there = [&](const char* word) { return lowered.find(word) != std::string::npos; };
      if (std::ranges::none_of(std::array{"path", "dir", "folder", "file", "load", "pretrained"}, is_there)) continue;
      std::ranges::replace(line, '\'', '"');
      const std::vector<std::string> stretches = split(line, '"');
      for (std::size_t quoted = 1; quoted < stretches.size(); quoted += 2) add_mention(stretches[quoted]);
    }
  }

  void add_imports(const fs::path& from, std::string line) {
    std::ranges::replace_if(
        line, [](char letter) { return contains(std::string_view(",()\t\r"), letter); }, ' ');
    std::vector<std::string> words = split(line, ' ');
    std::erase(words, "");
    if (words.size() < 2 || (words[0] != "from" && words[0] != "import")) return;
    const std::string& module = words[1];
    const fs::path start = module.starts_with('.') ? from : fs::path();
    add_module(start, module);
    // What `from` takes may be a module too.
    for (std::size_t w = 3; w < words.size() && words[0] == "from"; ++w)
      add_module(start, module + (module.ends_with('.') ? "" : ".") + words[w]);
  }

  Location folder_;
  References found_;
  std::set<std::string> code_;
  std::vector<std::string> unread_code_;
};

}  // namespace

bool References::has_below(const std::string& folder) const {
  const auto next = names.lower_bound(folder + "/");
  return next != names.end() && next->starts_with(folder + "/");
}

References references_in(const Location& folder, bool is_whole_folder) {
  return ReferenceFinder(folder).find(is_whole_folder);
}

Data config_if_readable(const Location& path) {
  try {
    return is_small_file(path) ? read_json_file(path) : Data();
  } catch (const Cancelled&) {
    throw;
  } catch (const Error&) {
    return {};
  }
}

std::vector<std::pair<std::string, std::string_view>> needed_parts(
    const std::function<Data(std::string_view)>& config) {
  std::vector<std::pair<std::string, std::string_view>> parts;
  const auto add = [&](const std::string& text, std::string_view list) {
    if (const auto name = plain_name(text); name && !name->empty()) parts.emplace_back(*name + "/", list);
  };
  if (const Data index = config(pipeline_index_name); index.is_table()) {
    for (const auto& [key, value] : index.as_table()) {
      if (!key.starts_with('_') && value.is_list() && value.as_list().size() == 2 && value.as_list().front().is_text())
        add(key, pipeline_index_name);
    }
  }
  if (const Data modules = config(modules_name); modules.is_list()) {
    for (const Data& module : modules.as_list()) {
      // Normalize saves nothing, and git keeps no empty folder.
      if (module.is_table() && module["path"].is_text() && !name_fits(module.text("path"), {"*normalize*"}))
        add(module.text("path"), modules_name);
    }
  }
  return parts;
}

std::string main_component(const std::function<Data(std::string_view)>& config) {
  if (const Data index = config(pipeline_index_name); index.is_table()) {
    for (const char* key : {"transformer", "unet", "prior", "decoder"}) {
      if (index[key].is_list() && !index[key].as_list().empty() && index[key].as_list().front().is_text()) return key;
    }
  }
  const Data modules = config(modules_name);
  if (!modules.is_list() || modules.as_list().empty()) return {};
  const Data& first = modules.as_list().front();
  return first.is_table() && first["path"].is_text() ? plain_name(first["path"].as_text()).value_or("") : "";
}

}  // namespace shardwright::huggingface
