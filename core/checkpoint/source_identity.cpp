#include "checkpoint/source_identity.hpp"

#include <fmt/format.h>

#include <array>
#include <map>
#include <set>
#include <shardwright/spec_data.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/tokenizer.hpp>

#include "checkpoint/native/native.hpp"
#include "registry/ledger.hpp"
#include "settings/options.hpp"
#include "transfer/checksum.hpp"

namespace shardwright {
namespace {

/// Weights beside the model, such as an adapter's, are hashed up to this size, or up to this share of the model's.
constexpr std::int64_t always_hashed_bytes = 256 << 20;
constexpr std::int64_t model_bytes_per_hashed_byte = 8;

std::string hash_of_file(const Location& file, Work& work) {
  return to_hex(stream_file(file, [&](auto... /*stretch*/) { work.advance(0); }));
}

/// The job id alone would not do: those who save ranks from memory choose their own tag, and may use one twice.
std::string native_contents(const StoredFile& file) {
  std::vector<std::uint64_t> numbers{file.job.value_or(0)};
  for (const Extent& extent : file.extents) numbers.push_back(extent.checksum);
  return to_hex(checksum_of(std::as_bytes(std::span(numbers))));
}

/// Whether the weights that have no name for their contents are few, and none of them the model's.
bool is_rest_worth_hashing(const Originals& originals) {
  std::int64_t model_bytes = 0;
  std::int64_t unnamed_bytes = 0;
  for (const Originals::Watched& one : originals.watched()) {
    if (!one.weights) continue;
    if (one.weights->is_model && one.contents().empty()) return false;
    if (one.weights->is_model) model_bytes += one.weights->size_bytes;
    if (one.contents().empty()) unnamed_bytes += one.weights->size_bytes;
  }
  return model_bytes > 0 && unnamed_bytes <= std::max(always_hashed_bytes, model_bytes / model_bytes_per_hashed_byte);
}

/// Leaves out what only says where things are, or whose it is to read, and sorts the rest.
Data decisive_part(const Data& table, const std::string& prefix, const Options& options) {
  using enum OptionType;
  std::map<std::string, Data> kept;
  for (const auto& [name, value] : table.as_table()) {
    const Option* option = options.find(prefix + name);
    const auto is_below = [&, below = name + "."](const Option& one) { return one.key.starts_with(below); };
    if (option == nullptr) {
      // Any other table is a command's own.
      if (prefix.empty() && std::ranges::any_of(options.all(), is_below)) kept[name] = value;
    } else if (option->type == model) {
      kept[name] = value.flag("is_output");
    } else if (option->type != path && option->type != output && (option->type != flag || value.as_bool())) {
      kept[name] = value;
    }
  }
  return Data::Table(kept.begin(), kept.end());
}

/// But for the layout and the format, which count as they turn out.
std::string decisive_settings(const Data& settings) {
  const Options options;
  const Data top = without(settings, {"output", "mesh", "pipeline", "plugins", "steps", "threads", "runtime", "quiet",
                                      "json", "replicas", "assume_complete"});
  const Data output = without(settings["output"], {"only_ranks", "force", "sync", "format"});
  // A step that reads an earlier one's output takes only its own changes.
  const Data& own = settings["model"]["settings"];
  return decisive_part(top, "", options).json() + decisive_part(output, "output.", options).json() +
         (own.is_null() ? "" : decisive_settings(own));
}

/// The version stands for what is shipped, since machines may have built that apart. Nothing if a user's code is in no
/// file.
std::optional<std::string> users_code(const Context& context) {
  constexpr std::array harmless{Storage::category, Runtime::category, Tokenizer::category};
  const Ledger& ledger = Ledger::of(context.registry);
  std::map<std::string, std::string> hashes;
  std::set<std::string> lines;
  for (const auto& [category, name, owner] : ledger.claims()) {
    if (contains(harmless, category) || ledger.is_shipped(category, name)) continue;
    if (!std::filesystem::is_regular_file(owner)) return std::nullopt;
    if (!hashes.contains(owner)) hashes[owner] = hash_of_file(owner, context.work);
    lines.insert(fmt::format("{} {} {}", category, name, hashes[owner]));
  }
  return fmt::format("{}\n{}", SHARDWRIGHT_VERSION, fmt::join(lines, "\n"));
}

}  // namespace

void watch_weights(Originals& originals, const Checkpoint& checkpoint, const std::string& format, bool is_model) {
  // Some formats take these from a file that they do not list.
  const std::uint64_t arguments = checksum_of(checkpoint.provenance ? checkpoint.provenance->arguments.json() : "");
  for (const StoredFile& file : checkpoint.files) {
    // Names say which rank a file is of, but a lone file may be called anything.
    const std::string role = fmt::format("{} {} {}", format, checkpoint.files.size() > 1 ? file.name : "", arguments);
    originals.add_watched(checkpoint.folder / file.name,
                          {{role, file.size_bytes, is_model, format == native_format ? native_contents(file) : ""}});
  }
}

std::string known_contents(const Context& context) {
  const bool hashes_weights = is_rest_worth_hashing(context.originals);
  std::set<std::string> seen;
  std::string text;
  for (const Originals::Watched& one : context.originals.watched()) {
    std::string line = one.weights ? fmt::format("{} {} ", one.weights->role, one.weights->size_bytes) : "";
    // A config is always hashed, so that its copy in a folder is the same as its copy in a bucket.
    if (!one.hash.empty()) {
      line += one.hash;
    } else if (!one.weights || (one.contents().empty() && hashes_weights)) {
      line += hash_of_file(one.file, context.work);
    } else if (!one.contents().empty()) {
      line += one.contents();
    } else if (!one.file.is_local()) {
      line += one.seen.version;
    }
    // One machine may open a file under two names where another has one.
    if (seen.insert(line).second) text += line + "\n";
  }
  return text;
}

std::optional<std::string> tag_of_job(const Context& context, const Plan& plan) {
  if (context.settings.has("mutator") || !is_rest_worth_hashing(context.originals)) return std::nullopt;
  const std::optional<std::string> code = users_code(context);
  if (!code) return std::nullopt;
  const Data layout{{"mesh", to_data(plan.mesh)},
                    {"cells", plan.cells},
                    {"family", plan.family},
                    {"chunks", context.settings["mesh"]["vpp"]},
                    {"layers", context.settings["pipeline"]["layers"]}};
  return to_hex(checksum_of(fmt::format("{}\n{}\n{}\n{}", known_contents(context), decisive_settings(context.settings),
                                        layout.json(), *code)));
}

}  // namespace shardwright
