#include "host/library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <boost/dll/runtime_symbol_info.hpp>
#include <boost/dll/shared_library.hpp>
#include <shardwright/error.hpp>
#include <shardwright/lazy.hpp>

namespace shardwright {

namespace {

/// Loads the library for good.
void* symbol_in(const std::filesystem::path& path, const std::string& symbol) {
  namespace mode = boost::dll::load_mode;
  try {
    // Binding now makes a missing symbol an error here, not a crash in the middle of a job.
    const auto flags = mode::rtld_now | mode::rtld_local | static_cast<mode::type>(RTLD_NODELETE);
    const boost::dll::shared_library library(std::filesystem::absolute(path), flags);
    return &library.get<char>(symbol);
  } catch (const std::system_error& problem) {
    // Boost wraps the loader's own words, which are the useful part.
    std::string cause = problem.what();
    constexpr std::string_view lead = "(dlerror: ";
    if (const std::size_t at = cause.find(lead); at != std::string::npos)
      cause = cause.substr(at + lead.size(), cause.rfind(')') - at - lead.size());
    throw Error(fmt::format("cannot load the plugin {}", path.string()), {.cause = cause});
  }
}

}  // namespace

PluginEntry open_plugin(const std::filesystem::path& path) {
  return reinterpret_cast<PluginEntry>(symbol_in(path, "shardwright_register"));
}

void* lazy_symbol(const void* anchor, const std::string& name, const std::string& symbol) {
  return symbol_in(boost::dll::symbol_location_ptr(anchor).replace_filename(name + lazy_ending), symbol);
}

std::filesystem::path library_file() {
  return std::filesystem::weakly_canonical(boost::dll::symbol_location(library_file));
}

}  // namespace shardwright
