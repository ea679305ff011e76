#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/host.hpp>
#include <shardwright/text.hpp>
#include <span>

#include "base/file.hpp"
#include "checkpoint/namings/naming.hpp"
#include "checkpoint/native/native.hpp"
#include "commands/commands.hpp"
#include "host/library.hpp"
#include "host/plugin_tag.hpp"
#include "model/cast.hpp"
#include "model/conventions.hpp"
#include "model/family.hpp"
#include "places.hpp"
#include "registry/blame.hpp"
#include "storage/local.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view builtin_ending = ".builtin.so";

/// A family, or by its longer ending a naming or conventions.
bool is_description(const fs::path& path) { return path.extension() == ".toml"; }

/// Libraries, then descriptions.
std::vector<fs::path> plugin_files(const fs::path& path) {
  if (!fs::is_directory(path)) return {path};
  std::vector<fs::path> files = list_folder(path);
  std::erase_if(files, [](const fs::path& file) {
    return (file.extension() != ".so" && !is_description(file)) || file.native().ends_with(lazy_ending);
  });
  std::ranges::stable_sort(files, {}, is_description);
  return files;
}

/// An installed copy has them in lib/shardwright/plugins, and a build tree in plugins.
fs::path shipped_folder() {
  const fs::path installed = library_folder() / "shardwright" / "plugins";
  return fs::is_directory(installed) ? installed : library_folder() / "plugins";
}

/// A user's is checked at once. A shipped one is read when a job needs it.
template <class Kind>
void add_description(Registry& registry, const std::string& name, const fs::path& file, bool is_shipped) {
  registry.add<Kind>(name, file);
  if (!is_shipped) registry.get<Kind>(name).check();
}

void load(Registry& registry, const fs::path& file, const std::optional<std::vector<std::string>>& wanted,
          bool is_shipped) {
  std::vector<Ledger::Plugin>& plugins = Ledger::of(registry).plugins;
  // A job may name a file twice, or one that is shipped.
  for (const Ledger::Plugin& plugin : is_shipped ? std::span<Ledger::Plugin>() : plugins) {
    std::error_code ignored;
    if (plugin.skipped.empty() && fs::equivalent(plugin.path, file, ignored)) return;
  }
  if (is_description(file)) {
    plugins.push_back({file.stem(), file});
    return Ledger::register_as(registry, file, [&](Registry& into) {
      if (file.native().ends_with(conventions_ending)) return into.add<Conventions>(file.stem().stem(), file);
      file.native().ends_with(naming_ending) ? add_description<Naming>(into, file.stem().stem(), file, is_shipped)
                                             : add_description<Family>(into, file.stem(), file, is_shipped);
    });
  }
  Ledger::Plugin& plugin = plugins.emplace_back(Ledger::Plugin{read_plugin_name(file), file});
  plugin.is_builtin = is_shipped && file.native().ends_with(builtin_ending);
  if (wanted && !plugin.is_builtin && !contains(*wanted, plugin.name)) {
    plugin.skipped = "the job's `load` leaves it out";
    return;
  }
  PluginEntry entry = nullptr;
  try {
    entry = open_plugin(file);
  } catch (const Error& problem) {
    // A shipped plugin may need a library that this machine lacks.
    if (!is_shipped || plugin.is_builtin) throw;
    plugin.skipped = problem.explanation().cause;
    return;
  }
  try {
    Ledger::run_entry(registry, file, entry);
  } catch (...) {
    throw Error(fmt::format("the plugin {} failed to register: {}", file.string(), current_failure()));
  }
}

/// A build tree has them in folders, as the sources are.
void load_shipped_from(const fs::path& folder, Registry& registry, const HostOptions& options) {
  for (const fs::path& file : plugin_files(folder)) load(registry, file, options.load, true);
  for (const fs::path& path : list_folder(folder)) {
    if (!path.has_extension() && fs::is_directory(path)) load_shipped_from(path, registry, options);
  }
}

void load_shipped(Registry& registry, const HostOptions& options) {
  const fs::path shipped = options.shipped.empty() ? shipped_folder() : options.shipped;
  if (!fs::is_directory(shipped)) return;
  load_shipped_from(shipped, registry, options);
}

std::vector<fs::path> paths_in_environment() {
  const char* listed = std::getenv("SHARDWRIGHT_PLUGIN_PATH");
  std::vector<fs::path> paths;
  for (const std::string& path : split(listed != nullptr ? listed : "", ':')) {
    // Unlike in PATH, an empty entry is not the current folder.
    if (!path.empty() && fs::exists(typed_path(path, {}))) paths.push_back(typed_path(path, {}));
  }
  return paths;
}

}  // namespace

std::string_view version() { return SHARDWRIGHT_VERSION; }

fs::path shipped_data_folder() {
  const fs::path in_build_tree = library_folder() / "configs";
  return fs::exists(in_build_tree / "demo.toml") ? in_build_tree : library_folder() / lib_to_data / "shardwright";
}

struct Host::State {
  Registry registry;
};

Host::Host(const HostOptions& options) : state_(std::make_unique<State>()) {
  std::vector<Ledger::Plugin>& plugins = Ledger::of(registry()).plugins;
  plugins.push_back({.name = "core", .path = library_file(), .is_builtin = true});
  Ledger::run_entry(registry(), library_file(), [](Registry& into) {
    register_native_format(into);
    register_local_storage(into);
    into.add_mutator<Cast>("cast");
    register_commands(into);
  });
  load_shipped(registry(), options);
  Ledger::end_shipped(registry());
  for (const std::vector<fs::path>& paths : {paths_in_environment(), options.paths}) {
    for (const fs::path& path : paths) {
      for (const fs::path& file : plugin_files(path)) load(registry(), file, std::nullopt, false);
    }
  }

  std::vector<std::string> names;
  names.reserve(plugins.size());
  for (const Ledger::Plugin& plugin : plugins) names.push_back(plugin.name);
  for (const std::string& name : options.load.value_or(std::vector<std::string>{})) {
    if (!contains(names, name))
      throw Error(fmt::format("`load` asks for the plugin `{}`, and there is none", name),
                  {.works = suggest(name, names)});
  }
}

Host::~Host() = default;

Registry& Host::registry() { return state_->registry; }
const Registry& Host::registry() const { return state_->registry; }

}  // namespace shardwright
