// How Hugging Face's libraries, and the trainers around them, lay out a model's folder.
#include <shardwright/error.hpp>
#include <shardwright/open_model.hpp>

#include "../extensions.hpp"
#include "adapter_guard.hpp"
#include "discovery.hpp"
#include "file_names.hpp"
#include "hub_cache.hpp"
#include "occupant.hpp"

namespace shardwright::huggingface {
namespace {

/// The cache's folders stand for commits on the Hub.
void guard_cache(const Incoming& output) {
  const Location& target = output.target;
  if (!target.is_local() || !is_occupied(target) || repository_around(weakly_canonical(target).path()).empty()) return;
  throw Error("cannot write to " + target.string(),
              {.where = output.where,
               .cause = "it is a download in the Hugging Face cache, which libraries take for the Hub's files",
               .works = "an output outside the cache"});
}

class HubFinder final : public Finder {
 public:
  Location locate(const Registry& registry, const std::string& name, const Location& base,
                  const std::string& where) const override {
    return locate_model(registry, name, base, where);
  }

  std::string download_command(const Location& folder) const override { return download_command_for(folder); }

  Discovered discover(const Registry& registry, const Location& path, const FileChoices& choices) const override {
    return huggingface::discover(registry, path, choices);
  }

  Checkpoint discover_base(const Location& path, const FileChoices& choices) const override {
    return huggingface::discover_base(path, choices);
  }

  bool loader_reads(std::string_view name) const override { return huggingface::loader_reads(name); }

  void guard_place(const Registry& registry, const Incoming& output) const override {
    guard_cache(output);
    guard_adapters_base(registry, output);
  }

  void guard_contents(const Registry& registry, const Incoming& output) const override {
    guard_whole_model(registry, output);
  }

  Occupant occupant_of(const Registry& registry, const Incoming& output) const override {
    return survey_place(registry, output);
  }
};

}  // namespace

void add_finder(Registry& registry) { registry.add<HubFinder>(default_extension); }

}  // namespace shardwright::huggingface
