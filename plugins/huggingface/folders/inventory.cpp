#include "inventory.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/safetensors.hpp>
#include <shardwright/text.hpp>
#include <utility>

#include "bounds.hpp"
#include "descent.hpp"
#include "library_files.hpp"
#include "references.hpp"
#include "run_names.hpp"
#include "verl_layout.hpp"

namespace shardwright::huggingface {
namespace fs = std::filesystem;
namespace {

constexpr std::ptrdiff_t max_folder_depth = 16;
/// Links to folders can make a small tree unfold without end.
constexpr std::size_t max_linked_folders = 1000;
constexpr const char* trusting = "--follow-links, if you trust what it leads to";

namespace stays {
constexpr const char* hidden = "hidden";
constexpr const char* unnamed = "no config, index or loader names the folder";
constexpr const char* other_step = "another step of the run";
constexpr const char* trainer_state = "a trainer's state, which is no part of the model";
constexpr const char* critic = "the value model that served the training; name the folder to convert it";
constexpr const char* bookkeeping = "a trainer's bookkeeping";
constexpr const char* copy = "another copy of the weights";
constexpr const char* unused_rank = "a rank's file that the checkpoint does not use";
constexpr const char* index = "the index of files that are not carried";
constexpr const char* of_base = "the base's weights are not used, and these are not its main ones; --keep carries them";
constexpr const char* of_bases_adapter = "it describes an adapter that is not carried";
constexpr const char* of_run = "it lies outside the step that is read, and no loader reads it";
constexpr const char* beside_file = "one file was named, and brings only what a loader reads with it";
constexpr const char* replaced = "the step that is read has its own";
constexpr const char* other_tokenizer = "the step that is read has its own tokenizer";
constexpr const char* other_template = "the step that is read has its own chat template";
constexpr const char* special = "no regular file";
constexpr const char* empty = "an empty folder";
}  // namespace stays

/// What `--keep` asks for.
class Wishes {
 public:
  explicit Wishes(std::vector<std::string> patterns) : patterns_(std::move(patterns)) {
    for (std::string& pattern : patterns_) {
      pattern = fs::path(pattern).lexically_normal();
      if (pattern.ends_with('/')) pattern.pop_back();
    }
  }

  bool name(const std::string& entry) const {
    return std::ranges::any_of(patterns_, [&](const std::string& pattern) { return fits(pattern, entry); });
  }

  bool reach_into(const std::string& folder) const {
    const std::size_t depth = split(folder, '/').size();
    return std::ranges::any_of(patterns_, [&](const std::string& pattern) {
      std::vector<std::string> steps = split(pattern, '/');
      if (steps.size() <= depth) return false;
      steps.resize(depth);
      return fits(join(steps, "/"), folder);
    });
  }

 private:
  static bool fits(const std::string& pattern, const std::string& entry) {
    return pattern == entry || ::fnmatch(pattern.c_str(), entry.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0;
  }

  std::vector<std::string> patterns_;
};

/// Why a folder is looked into, which decides what becomes of its entries.
enum class Reach : std::uint8_t {
  top,
  /// A config, an index or a loader names it, or one above it.
  named,
  /// The user asked for all of it.
  kept,
  /// It holds some of the checkpoint's own files, or something that is named or asked for.
  passing
};

struct FolderEntry {
  Location path;
  /// As it would be called in an output.
  std::string name;
  Reach reach;

  std::string file_name() const { return path.filename(); }
  bool is_hidden() const { return file_name().starts_with('.'); }
};

/// What the start of a file shows to be wrong with it, if the model does not load without it; else empty.
std::string damage_of(const FolderEntry& entry) {
  const auto weights = weights_name(entry.file_name());
  const bool is_parts = entry.reach == Reach::named && weights && weights->role() == WeightsName::Role::model;
  if (!is_parts && !loader_reads(entry.name)) return {};
  try {
    // This refuses a Git LFS pointer.
    read_bytes(entry.path, 0, std::min<std::int64_t>(file_size(entry.path), 64));
    if (is_parts && weights->ending == "safetensors" && !weights->is_index) read_safetensors(entry.path);
  } catch (const Cancelled&) {
    throw;
  } catch (const Error& problem) {
    return problem.explanation().cause.empty() ? problem.headline() : problem.explanation().cause;
  }
  return {};
}

class Inventory {
 public:
  Inventory(Checkpoint& checkpoint, const Location& given, const FileChoices& choices, const HeaderReader& read)
      : checkpoint_(checkpoint),
        given_(given),
        root_(is_directory(given) ? given : absolute(given).parent_path()),
        follows_links_(choices.follows_links),
        wishes_(choices.keep),
        read_now_(read),
        bounds_(root_) {
    for (const auto* files : {&checkpoint.files, &checkpoint.absent}) {
      for (const StoredFile& file : *files) add_own(checkpoint.folder / file.name);
    }
    if (checkpoint.plan) add_own(checkpoint.folder / manifest_name);
  }

  /// A format may list side files itself, as the native one does with their checksums.
  void admit_listed() {
    for (SideFile& side : std::exchange(checkpoint_.side_files, {})) {
      const Location path = path_of(checkpoint_, side);
      taken_.insert(side.name);
      if (side.literal.empty()) add_own(path);
      // One that is missing is damage, which reading it reports.
      std::error_code absent;
      if (!side.literal.empty() || !exists(path, absent) || is_permitted(path, side.name))
        checkpoint_.side_files.push_back(std::move(side));
    }
  }

  /// Tensors must parse as such, so their files may lie anywhere. Opaque values and arguments are copied unseen.
  void guard_own() {
    std::set<std::size_t> copied;
    for (const StoredTensor& tensor : checkpoint_.tensors) {
      const auto entry = checkpoint_.entries.find(tensor.name);
      if (entry == checkpoint_.entries.end() || !entry->second.is_opaque) continue;
      for (const Piece& piece : tensor.pieces) {
        if (piece.literal.empty()) copied.insert(piece.file);
      }
    }
    for (std::size_t f = 0; f < checkpoint_.files.size(); ++f) {
      const std::string& name = checkpoint_.files[f].name;
      const Location path = checkpoint_.folder / name;
      if (!copied.contains(f) && !name.ends_with(".json")) continue;
      // `--drop` would not keep its bytes out, so this is no objection.
      if (const std::string breach = breach_by(path); !breach.empty())
        throw Error(fmt::format("cannot read {}", path.string()), {.cause = breach, .works = trusting});
    }
  }

  void add_folder(const Location& folder, Scope scope) {
    scope_ = scope;
    inner_ = is_first_folder_ ? std::set<std::string>() : taken_;
    is_first_folder_ = false;
    settled_ = settled_sets(folder);
    references_ = references_in(folder, scope != Scope::lone_file);
    for (const Account::Objection& objection : references_.objections)
      checkpoint_.account.objections.push_back(objection);
    if (scope == Scope::lone_file && !checkpoint_.files.empty()) object_to_other_ranks();
    visit(folder, "", Reach::top);
    own_.insert(spelt_out(folder));
  }

 private:
  void add_own(const Location& path) {
    const Location file = spelt_out(path);
    own_.insert(file);
    for (Location above = file.parent_path(); own_folders_.insert(above).second;) above = above.parent_path();
  }

  /// Read alone, a rank's file looks like a smaller model.
  void object_to_other_ranks() {
    const std::string name = given_.filename();
    if (!is_rank_file(name)) return;
    for (const Location& other : list_folder(root_)) {
      if (series_of(other) != series_of(given_) || !own_.insert(spelt_out(other)).second) continue;
      object(other.filename(), fmt::format("it holds more of the model that {} is one rank's part of", name),
             fmt::format("the folder {} as the model", root_.string()));
    }
  }

  void visit(const Location& folder, const std::string& below, Reach reach) {
    const std::vector<Location> paths = list_folder(folder);
    if (paths.empty() && reach != Reach::top) leave({folder, below, reach}, stays::empty);
    // A component's folder has a model of its own, beside which there may be copies.
    const bool is_component = reach == Reach::named && !holds_own_weights(folder);
    const Checkpoint component = is_component ? preferred_weights(paths) : Checkpoint();
    Copies copies(is_component ? component : checkpoint_, read_);
    if (!folder.is_local()) look_ahead(paths, below, reach, component);
    std::vector<FolderEntry> indexes;
    for (const Location& path : paths) {
      const FolderEntry entry{path, below + path.filename().string(), reach};
      if (own_.contains(spelt_out(path)) || entry.name == job_file_name) continue;
      const auto weights = weights_name(entry.file_name());
      if (is_folder(entry)) {
        add_subfolder(entry);
      } else if (weights && weights->is_index && !is_wished(entry)) {
        indexes.push_back(entry);
      } else if (std::ranges::count(component.files, entry.file_name(), &StoredFile::name) > 0) {
        carry(entry);
      } else {
        add_file(entry, copies);
      }
    }
    for (const FolderEntry& index : indexes) add_index(index);
  }

  /// Reads side by side what visit() will want of a distant folder's files.
  void look_ahead(const std::vector<Location>& paths, const std::string& below, Reach reach,
                  const Checkpoint& component) {
    const bool compares =
        (reach == Reach::named || (scope_ != Scope::base && scope_ != Scope::lone_file)) &&
        (reach != Reach::passing || (!paths.empty() && holds_own_weights(paths.front().parent_path())));
    side_by_side(root_, paths.size(), [&](std::size_t p, const AwaitTurn& await_turn) {
      const FolderEntry entry{paths[p], below + paths[p].filename().string(), reach};
      if (own_.contains(spelt_out(entry.path)) || why_stays_by_name(entry) != nullptr || !is_regular_file(entry.path))
        return;
      const auto weights = weights_name(entry.file_name());
      if (!weights || is_wished(entry) ||
          std::ranges::count(component.files, entry.file_name(), &StoredFile::name) > 0) {
        std::string damage = damage_of(entry);
        await_turn();
        damage_.emplace(entry.path, std::move(damage));
      } else if (compares && !weights->is_index && !weights->is_export()) {
        std::optional<Checkpoint> header = read_now_(entry.path);
        await_turn();
        headers_.emplace(entry.path, std::move(header));
      }
    });
  }

  bool holds_own_weights(const Location& folder) const {
    return !checkpoint_.files.empty() &&
           spelt_out(checkpoint_.folder / checkpoint_.files.front().name).parent_path() == spelt_out(folder);
  }

  /// The files that a loader would take of a component's, with their tensors if there is anything to compare.
  Checkpoint preferred_weights(const std::vector<Location>& paths) const {
    Checkpoint found;
    const std::optional<WeightsName> best = preferred_among(paths);
    if (!best) return found;
    bool has_others = false;
    for (const Location& path : paths) {
      const auto name = weights_name(path.filename().native());
      if (!name || name->is_index || path.filename().native().starts_with('.')) continue;
      if (name->goes_with(*best)) found.files.push_back({path.filename()});
      has_others = has_others || !name->goes_with(*best);
    }
    found.folder = paths.front().parent_path();
    side_by_side(found.folder, has_others ? found.files.size() : 0, [&](std::size_t f, const AwaitTurn& await_turn) {
      if (found.folder.is_local()) await_turn();
      Checkpoint part = read_now_(found.folder / found.files[f].name).value_or(Checkpoint());
      await_turn();
      for (StoredTensor& tensor : part.tensors) {
        for (Piece& piece : tensor.pieces) piece.file = f;
        found.tensors.push_back(std::move(tensor));
      }
    });
    return found;
  }

  /// Of a link that leads nowhere, only the name can tell.
  bool is_folder(const FolderEntry& entry) const {
    std::error_code unreadable;
    if (exists(entry.path, unreadable)) return is_directory(entry.path, unreadable);
    return !entry.path.has_extension() && is_working_folder(entry.path) && !references_.names.contains(entry.name);
  }

  /// The name from the path that the user gave, where that differs by the step's folder.
  std::string shown(const FolderEntry& entry) const {
    return is_spelt_within(entry.path, root_) ? spelt_out(entry.path).lexically_relative(spelt_out(root_)).string()
                                              : entry.name;
  }

  bool is_wished(const FolderEntry& entry) const {
    return (entry.reach == Reach::kept && !entry.is_hidden()) || wishes_.name(entry.name) || wishes_.name(shown(entry));
  }

  /// The sets of a tokenizer's files that `folder` may not add to.
  std::set<TokenizerSet> settled_sets(const Location& folder) const {
    std::set<TokenizerSet> sets;
    for (const std::string& name : inner_) {
      sets.insert(tokenizer_set_of(name));
      const Data settings =
          name.ends_with("tokenizer_config.json") && is_tokenizer_file(name) ? side_config(checkpoint_, name) : Data();
      if (settings.is_table() && settings.has("chat_template")) sets.insert(TokenizerSet::chat_template);
    }
    sets.erase(TokenizerSet::none);
    // Settings that lie with another vocabulary are that one's.
    const auto is_vocabulary = [](const Location& path) {
      return path.filename() / "" == tokenizer_folder ||
             tokenizer_set_of(path.filename().native()) == TokenizerSet::vocabulary;
    };
    if (sets.contains(TokenizerSet::vocabulary) && std::ranges::any_of(list_folder(folder), is_vocabulary))
      sets.insert(TokenizerSet::settings);
    return sets;
  }

  /// Null unless an earlier folder has something in its place.
  const char* why_replaced(const std::string& name) const {
    const auto next = inner_.lower_bound(name + "/");
    if (inner_.contains(name) || (next != inner_.end() && next->starts_with(name + "/"))) return stays::replaced;
    const TokenizerSet set = tokenizer_set_of(name);
    if (!settled_.contains(set)) return nullptr;
    return set == TokenizerSet::chat_template ? stays::other_template : stays::other_tokenizer;
  }

  bool is_replaced(const std::string& name) const { return why_replaced(name) != nullptr; }

  void add_subfolder(const FolderEntry& entry) {
    const char* why = why_folder_stays(entry);
    const bool is_passed = own_folders_.contains(spelt_out(entry.path)) || references_.has_below(entry.name) ||
                           wishes_.reach_into(entry.name) || wishes_.reach_into(shown(entry));
    const Reach reach = is_wished(entry) ? Reach::kept : (why == nullptr ? Reach::named : Reach::passing);
    if (reach == Reach::passing && !is_passed) return leave(entry, why);
    if (!is_permitted(entry.path, entry.name + "/")) return;
    const bool is_endless = is_symlink(entry.path) && (lies_within(entry.path.parent_path(), entry.path) ||
                                                       ++linked_folders_ > max_linked_folders);
    if (is_endless || std::ranges::count(entry.name, '/') >= max_folder_depth)
      return object(entry.name + "/", "it holds itself, or is nested too deeply", "");
    visit(entry.path, entry.name + "/", reach);
  }

  /// Null if it travels.
  const char* why_folder_stays(const FolderEntry& entry) const {
    if (entry.is_hidden()) return stays::hidden;
    if (entry.reach == Reach::top && is_replaced(entry.name)) return stays::replaced;
    if (references_.names.contains(entry.name)) return nullptr;
    if (entry.reach == Reach::named) return is_working_folder(entry.path) ? stays::unnamed : nullptr;
    if (scope_ == Scope::lone_file) return stays::beside_file;
    if (is_trainer_state(entry.path)) return stays::trainer_state;
    if (is_verl_critic(entry.path)) return stays::critic;
    return step_in(entry.path) ? stays::other_step : stays::unnamed;
  }

  void add_file(const FolderEntry& entry, Copies& copies) {
    if (is_wished(entry)) return taken_.contains(entry.name) ? leave(entry, stays::replaced) : carry(entry);
    if (const char* why = why_stays_by_name(entry)) return leave(entry, why);
    const auto weights = weights_name(entry.file_name());
    // Code that mentions pytorch_model.bin does not make that a second model.
    const bool is_named =
        references_.names.contains(entry.name) && (!weights || weights->role() == WeightsName::Role::none);
    if (is_named) return carry(entry);
    if (weights) return add_weights(entry, *weights, copies);
    if (const char* why = why_plain_file_stays(entry)) return leave(entry, why);
    carry(entry);
  }

  const char* why_stays_by_name(const FolderEntry& entry) const {
    if (entry.is_hidden()) return stays::hidden;
    if (const char* why = why_replaced(entry.name)) return why;
    if (is_trainer_state(entry.path)) return stays::trainer_state;
    if (is_bookkeeping(entry.path)) return stays::bookkeeping;
    if (entry.name == manifest_name) return stays::index;
    return is_rank_file(entry.file_name()) && entry.reach != Reach::named ? stays::unused_rank : nullptr;
  }

  const char* why_plain_file_stays(const FolderEntry& entry) const {
    if (entry.reach == Reach::passing) return stays::unnamed;
    if (entry.reach != Reach::top) return nullptr;
    // These send a loader to weights that do not come along.
    if (scope_ == Scope::base && entry.name == adapter_config_name) return stays::of_bases_adapter;
    if (scope_ == Scope::lone_file) {
      const auto lone = weights_name(given_.filename().native());
      const bool is_whole = lone && lone->role() == WeightsName::Role::model;
      const bool misleads = entry.name == pipeline_index_name || (entry.name == adapter_config_name && is_whole);
      // Code is read only if a config names it, and then it does not get here.
      return loader_reads(entry.name) && !misleads && !entry.name.ends_with(".py") ? nullptr : stays::beside_file;
    }
    return scope_ == Scope::run && !loader_reads(entry.name) && !is_card_or_licence(entry.name) ? stays::of_run
                                                                                                : nullptr;
  }

  void add_weights(const FolderEntry& entry, const WeightsName& name, Copies& copies) {
    if (entry.reach != Reach::named && scope_ == Scope::base) {
      const bool is_main = name.role() == WeightsName::Role::model || name.is_export();
      return leave(entry, is_main ? replaced_by_checkpoint : stays::of_base);
    }
    if (entry.reach != Reach::named && scope_ == Scope::lone_file) return add_weights_beside_file(entry, name);
    if (entry.reach == Reach::passing && !holds_own_weights(entry.path.parent_path()))
      return leave(entry, stays::unnamed);
    const Copies::Kind kind = copies.judge(entry.path, name);
    if (kind == Copies::Kind::copy) return leave(entry, stays::copy);
    if (kind == Copies::Kind::other_step) return leave(entry, stays::other_step);
    if (kind == Copies::Kind::trainer_state) return leave(entry, stays::trainer_state);
    if (entry.reach == Reach::passing)
      return object(entry.name, "it holds further weights, among the checkpoint's own files", keeping(entry));
    // Engines load every safetensors file of a folder, so the older values could win.
    const bool competes = kind == Copies::Kind::mixed && name.ending == "safetensors" && name.precision.empty();
    if (entry.reach == Reach::top && (competes || is_loaded_first(entry.name)))
      return object(entry.name, "it is named as the model's weights, and holds tensors that the model lacks",
                    as_model());
    carry(entry);
  }

  void add_weights_beside_file(const FolderEntry& entry, const WeightsName& name) {
    const auto lone = weights_name(given_.filename().native());
    if (checkpoint_.files.empty() || !lone || lone->shards == 0 || !name.goes_with(*lone))
      return leave(entry, stays::beside_file);
    object(entry.name, fmt::format("it holds more of the model that {} is a part of", given_.filename().string()),
           fmt::format("the folder {} as the model", root_.string()));
  }

  /// Whether the checkpoint's files are those that this index lists. It may be long, and distant.
  bool was_read(const FolderEntry& index) const {
    const Location folder = index.path.parent_path();
    if (checkpoint_.provenance || checkpoint_.plan || checkpoint_.files.size() < 2 || folder != checkpoint_.folder ||
        folder != given_ || !index.file_name().ends_with(".safetensors.index.json"))
      return false;
    const auto own = weights_name(checkpoint_.files.front().name);
    const auto name = weights_name(index.file_name());
    return own && name->goes_with(*own) && model_files_in(folder) == std::vector{index.file_name()};
  }

  /// An index goes where its files go. The output has its own for the checkpoint's.
  void add_index(const FolderEntry& entry) {
    if (was_read(entry)) return;
    const Data index = entry.is_hidden() ? Data() : config_if_readable(entry.path);
    std::set<std::string> files;
    if (index.is_table() && index["weight_map"].is_table()) {
      for (const auto& [tensor, file] : index["weight_map"].as_table()) {
        if (file.is_text()) files.insert(file.as_text());
      }
    }
    const auto is_own = [&](const std::string& file) {
      const Location path = spelt_out(entry.path.parent_path() / file);
      return std::ranges::any_of(checkpoint_.files, [&](const StoredFile& own) {
        return path.filename() == fs::path(own.name).filename() && path == spelt_out(checkpoint_.folder / own.name);
      });
    };
    const auto is_carried = [&](const std::string& file) {
      return taken_.contains(fs::path(entry.name).replace_filename(file).string());
    };
    if (std::ranges::any_of(files, is_own)) return;
    if (is_replaced(entry.name) || std::ranges::none_of(files, is_carried))
      return leave(entry, entry.is_hidden() ? stays::hidden : stays::index);
    if (!is_loaded_first(entry.name)) return carry(entry);
    object(entry.name, "it indexes other weights than the model's, under the name that loaders look for", as_model());
  }

  void carry(const FolderEntry& entry) {
    std::error_code problem;

    taken_.insert(entry.name);
    if (is_symlink(entry.path) && !exists(entry.path, problem)) {
      return object(entry.name,
                    fmt::format("it is a link to {}, which is not there", fs::read_symlink(entry.path.path()).string()),
                    "put the file in its place");
    }
    if (!is_regular_file(entry.path, problem)) {
      return loader_reads(entry.name) ? object(entry.name, "it is no regular file", "put a file in its place")
                                      : leave(entry, stays::special);
    }
    if (!is_permitted(entry.path, entry.name)) return;
    if (const std::string damage = damage_.contains(entry.path) ? damage_[entry.path] : damage_of(entry);
        !damage.empty())
      object(entry.name, damage, "download or copy it again");
    const bool is_in_place = spelt_out(entry.path) == spelt_out(checkpoint_.folder / entry.name);
    checkpoint_.side_files.push_back(
        {.name = entry.name, .size_bytes = file_size(entry.path), .source = is_in_place ? Location() : entry.path});
  }

  /// A format that points outside the folder does so knowingly.
  std::string breach_by(const Location& path) const {
    return follows_links_ || !is_spelt_within(path, root_) ? "" : bounds_.breach_by(path);
  }

  /// Objects to what may not be copied. Returns whether to list it: a job that only reads still needs the configs.
  bool is_permitted(const Location& path, const std::string& name) {
    if (const std::string breach = breach_by(path); !breach.empty()) {
      object(name, breach, trusting);
    } else if (!may_read(path, name.ends_with('/'))) {
      object(name, "you may not read it", "get the right to read it");
    } else {
      return true;
    }
    return name == config_name || name == adapter_config_name;
  }

  static std::string keeping(const FolderEntry& entry) { return "--keep " + entry.name; }
  static std::string as_model() { return "name the file or the index that is meant as the model"; }

  void leave(const FolderEntry& entry, const char* why) {
    checkpoint_.account.leave_out(shown(entry) + (is_folder(entry) ? "/" : ""), why);
  }

  void object(const std::string& name, const std::string& why, const std::string& works) {
    checkpoint_.account.object(name, why, works);
  }

  Checkpoint& checkpoint_;
  Location given_;
  Location root_;
  bool follows_links_;
  Wishes wishes_;
  const HeaderReader& read_now_;
  /// What look_ahead() has found, until it is asked for.
  std::map<Location, std::optional<Checkpoint>> headers_;
  std::map<Location, std::string> damage_;
  HeaderReader read_ = [this](const Location& path) {
    auto held = headers_.extract(path);
    return held ? std::move(held.mapped()) : read_now_(path);
  };
  Bounds bounds_;
  /// What is accounted for already: the format's own files, and the folders that are done.
  std::set<Location> own_;
  std::set<Location> own_folders_;
  /// The names that are carried or objected to, and those of them that came from earlier folders.
  std::set<std::string> taken_;
  std::set<std::string> inner_;
  std::set<TokenizerSet> settled_;
  bool is_first_folder_ = true;
  std::size_t linked_folders_ = 0;

  Scope scope_ = Scope::model;
  References references_;
};

}  // namespace

void take_inventory(Checkpoint& checkpoint, const Premises& premises, const FileChoices& choices,
                    const HeaderReader& read) {
  Inventory inventory(checkpoint, premises.given, choices, read);
  inventory.guard_own();
  inventory.admit_listed();
  for (const auto& [folder, scope] : premises.folders) inventory.add_folder(folder, scope);
}

}  // namespace shardwright::huggingface
