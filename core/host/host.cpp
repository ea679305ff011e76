#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/host.hpp>

#include "base/blame.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "formats/builtin.hpp"
#include "formats/naming.hpp"
#include "host/library.hpp"
#include "host/plugin_tag.hpp"
#include "model/cast.hpp"
#include "model/family.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

/// A family, or by its longer ending a naming.
bool is_description(const fs::path& path) { return path.extension() == ".toml"; }

/// Libraries, then descriptions.
std::vector<fs::path> plugin_files(const fs::path& path) {
  if (!fs::is_directory(path)) return {path};
  std::vector<fs::path> files = list_folder(path);
  std::erase_if(files, [](const fs::path& file) { return file.extension() != ".so" && !is_description(file); });
  std::ranges::stable_sort(files, {}, is_description);
  return files;
}

/// An installed copy has them in lib/shardwright/plugins, and a build tree in plugins.
fs::path shipped_folder() {
  const fs::path installed = library_folder() / "shardwright" / "plugins";
  return fs::is_directory(installed) ? installed : library_folder() / "plugins";
}

}  // namespace

std::string_view version() { return SHARDWRIGHT_VERSION; }

Host::Host(const HostOptions& options) {
  plugins_.push_back({"core", library_folder()});
  registry_.run_entry(plugins_.back().path, [](Registry& registry) {
    register_native_format(registry);
    register_huggingface_format(registry);
    registry.add_mutator<Cast>("cast");
  });
  const fs::path shipped = options.shipped.empty() ? shipped_folder() : options.shipped;
  if (fs::is_directory(shipped)) {
    // A build tree has them in folders, as the sources are.
    std::vector<fs::path> folders = list_folder(shipped);
    std::erase_if(folders, [](const fs::path& path) { return !fs::is_directory(path) || path.has_extension(); });
    folders.insert(folders.begin(), shipped);
    for (const fs::path& folder : folders) {
      for (const fs::path& file : plugin_files(folder)) load(file, true, options);
    }
  }
  const char* listed = std::getenv("SHARDWRIGHT_PLUGIN_PATH");
  for (const std::string& path : split(listed != nullptr ? listed : "", ':')) {
    // Unlike in PATH, an empty entry is not the current folder.
    if (path.empty() || !fs::exists(path)) continue;
    for (const fs::path& file : plugin_files(path)) load(file, false, options);
  }
  for (const fs::path& path : options.paths) {
    for (const fs::path& file : plugin_files(path)) load(file, false, options);
  }

  std::vector<std::string> names;
  names.reserve(plugins_.size());
  for (const PluginInfo& plugin : plugins_) names.push_back(plugin.name);
  for (const std::string& name : options.load.value_or(std::vector<std::string>{})) {
    if (!contains(names, name))
      throw Error(fmt::format("`load` asks for the plugin `{}`, and there is none", name),
                  {.works = suggest(name, names)});
  }
}

void Host::load(const fs::path& file, bool is_shipped, const HostOptions& options) {
  for (PluginInfo& plugin : plugins_) {
    std::error_code ignored;
    if (plugin.skipped.empty() && fs::equivalent(plugin.path, file, ignored)) return;
  }
  if (file.native().ends_with(naming_ending)) {
    plugins_.push_back({file.stem(), file});
    registry_.run_entry(file, [&](Registry& registry) { registry.add<Naming>(file.stem().stem(), file); });
    return;
  }
  if (is_description(file)) {
    plugins_.push_back({file.stem(), file});
    registry_.run_entry(file, [&](Registry& registry) { registry.add<Family>(file.stem(), file); });
    return;
  }
  PluginInfo& plugin = plugins_.emplace_back(PluginInfo{read_plugin_name(file), file});
  if (is_shipped && options.load && !contains(*options.load, plugin.name)) {
    plugin.skipped = "the job's `load` leaves it out";
    return;
  }
  PluginEntry entry = nullptr;
  try {
    entry = open_plugin(file);
  } catch (const Error& problem) {
    // A shipped plugin may need a library that this machine lacks, such as MPI.
    if (!is_shipped) throw;
    const std::string_view message = problem.what();
    plugin.skipped = message.substr(message.find("cause: ") + std::string_view("cause: ").size());
    return;
  }
  try {
    registry_.run_entry(file, entry);
  } catch (...) {
    throw Error(fmt::format("the plugin {} failed to register: {}", file.string(), current_failure()));
  }
}

}  // namespace shardwright
