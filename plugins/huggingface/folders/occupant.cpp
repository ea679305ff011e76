#include "occupant.hpp"

#include <fnmatch.h>

#include <array>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "descent.hpp"
#include "discovery.hpp"
#include "file_names.hpp"
#include "run_names.hpp"
#include "weight_names.hpp"

namespace shardwright::huggingface {
namespace fs = std::filesystem;
namespace {

/// After so many, a subfolder is taken to be none of the checkpoint's. It might be a data set of millions.
constexpr std::size_t max_others_sought = 256;

/// These show a checkpoint even if it is too damaged to read. `#` is a number.
constexpr std::array own_names{"rank-#.safetensors", "shardwright.json", ".shardwright-job"};
constexpr std::array library_names{"model.safetensors", "model-#-of-#.safetensors", "pytorch_model.bin",
                                   "pytorch_model-#-of-#.bin"};

/// What a model's or a step's folder has beside the files that a loader reads, and what tools leave in it.
constexpr std::array paper_names{"README.md",          "LICENSE*",          "NOTICE*",        "USE_POLICY.md",
                                 "trainer_state.json", "training_args.bin", "optimizer.pt",   "scheduler.pt",
                                 "scaler.pt",          "rng_state*.pth",    ".gitattributes", ".DS_Store"};
constexpr std::array paper_folders{"__pycache__/", ".cache/huggingface/"};

/// The small file by which a run names its last step.
constexpr std::array tracker_names{"latest", "latest_*iteration.txt"};

bool is_one_of(std::span<const char* const> patterns, const std::string& name) {
  return std::ranges::any_of(patterns,
                             [&](const char* pattern) { return ::fnmatch(pattern, name.c_str(), FNM_PATHNAME) == 0; });
}

std::string with_hashes(const std::string& name) {
  std::string shape;
  for (const char c : name) {
    const bool is_digit = c >= '0' && c <= '9';
    if (!is_digit || !shape.ends_with('#')) shape += is_digit ? '#' : c;
  }
  return shape;
}

bool is_paper(const std::string& name) {
  return is_one_of(paper_names, name) ||
         std::ranges::any_of(paper_folders, [&](const char* folder) { return name.starts_with(folder); });
}

std::string file_name_in(const std::string& name) { return name.substr(name.rfind('/') + 1); }

/// Stricter than for copying, where a wrong guess loses nothing: tokenizer.py or best.model may be the user's own.
bool is_loaded(std::string name) {
  if (name_fits(name, {"tokenizer/*"})) name = file_name_in(name);
  if (contains(name, '/')) return name_fits(name, {"additional_chat_templates/*.jinja"});
  constexpr std::array code_names{"modeling_*", "configuration_*", "tokenization_*", "processing_*",
                                  "image_processing_*"};
  if (name.ends_with(".py") && !is_one_of(code_names, name)) return false;
  if (name.ends_with(".model") && !is_one_of(std::array{"*token*", "*piece*", "*spm*"}, name)) return false;
  return loader_reads(name) || is_one_of(std::array{"*.safetensors.index.json", "*.bin.index.json"}, name);
}

/// For a file in a subfolder that the model names. Any word in a config may name one, and anything may be put there.
bool is_of_component(const std::string& name) {
  const std::string file = file_name_in(name);
  const auto weights = weights_name(file);
  return weights ? weights->role() != WeightsName::Role::none
                 : is_loaded(file) || is_paper(file) || name_fits(file, {"*_config.json"});
}

bool has_marks(const Location& folder) {
  return std::ranges::any_of(list_folder(folder),
                             [](const Location& file) { return was_written_as(file, file.filename()); });
}

/// Whether a folder has a file whose name passes `test`, at most `depth` subfolders down.
bool has_file(const Location& folder, bool (*test)(std::string_view), int depth) {
  try {
    return std::ranges::any_of(list_folder(folder), [&](const Location& entry) {
      return test(entry.filename().native()) ||
             (depth > 0 && is_directory_quietly(entry) && has_file(entry, test, depth - 1));
    });
  } catch (const Error&) {
    return false;
  }
}

class Survey {
 public:
  Survey(Location folder, const Incoming& incoming)
      : folder_(std::move(folder)),
        is_marked_(has_marks(folder_)),
        weights_(incoming.weights.begin(), incoming.weights.end()) {
    for (const SideFile& side : incoming.side_files) companions_.insert(side.name);
  }

  Occupant look() {
    found_ = {};
    papers_.clear();
    has_checkpoint_ = false;
    walk("");
    if (has_checkpoint_) return found_;
    for (const auto* names : {&found_.own, &papers_})
      found_.others.insert(found_.others.end(), names->begin(), names->end());
    std::ranges::sort(found_.others);
    return {.others = found_.others};
  }

  void add_companions(const std::vector<std::string>& names) { companions_.insert(names.begin(), names.end()); }

  /// Adds what a format says of the folder. The first look has shown what else is there.
  void add_checkpoint(const Checkpoint& checkpoint) {
    const std::string step = name_of(checkpoint.folder / "");
    if (step != "." && !is_only_step(step) && !is_main_component(step)) return;
    weights_folder_ = step;
    for (const StoredFile& file : checkpoint.files) weights_.insert(name_of(checkpoint.folder / file.name));
    // Reading takes along whatever lies beside the weights, notes and all.
    for (const SideFile& side : checkpoint.side_files) {
      const bool is_component = !is_marked_ && contains(side.name, '/') && is_of_component(side.name);
      if (side.checksum || is_component || is_own_by_name(side.name))
        companions_.insert(name_of(path_of(checkpoint, side)));
    }
  }

 private:
  std::string name_of(const Location& path) const {
    return absolute(path).lexically_normal().lexically_relative(folder_);
  }

  /// Where the marks show what was written, a name vouches only for a config or a tokenizer: editors and libraries save
  /// those anew.
  bool is_own_by_name(const std::string& name) const {
    if (is_marked_) return is_loaded(name) && !contains(name, '/') && !name.ends_with(".py");
    return is_loaded(name) || (name == weights_folder_ + file_name_in(name) && is_loaded(file_name_in(name)));
  }

  bool is_named_as_weights(const std::string& name) const {
    const std::string shape = with_hashes(name);
    return contains(own_names, shape) || (!is_marked_ && contains(library_names, shape));
  }

  bool is_main_component(const std::string& step) const {
    const Location component = component_of(folder_);
    return !component.empty() && name_of(component / "") == step;
  }

  /// A folder with a step in it is a run. It is that step's checkpoint only if it names it, and has no other.
  bool is_only_step(const std::string& step) const {
    const auto is_tracker = [](const std::string& file) { return is_one_of(tracker_names, file); };
    const auto is_elsewhere = [&](const std::string& file) {
      return contains(file, '/') && !file.starts_with(step) && !companions_.contains(file) && !is_loaded(file);
    };
    return std::ranges::any_of(found_.own, is_tracker) && std::ranges::none_of(found_.own, is_elsewhere);
  }

  void walk(const std::string& below) {
    const std::size_t own_before = found_.own.size();
    const std::size_t others_before = found_.others.size();
    const auto is_all_others = [&] { return !below.empty() && found_.own.size() == own_before; };
    for (const Location& path : list_folder(folder_ / below)) {
      const std::string name = below + path.filename().native();
      !is_symlink(path) && is_directory(path) ? add_folder(name + "/") : add_file(name);
      if (is_all_others() && others_seen_ > max_others_sought && found_.others.size() > others_before) break;
    }
    if (!is_all_others() || found_.others.size() == others_before) return;
    found_.others.resize(others_before);
    found_.others.push_back(below);
  }

  void add_folder(const std::string& name) {
    if (name.starts_with(aside_prefix)) has_checkpoint_ = true;
    if (name.starts_with(aside_prefix) || ::fnmatch(".ranks-*.partial/", name.c_str(), FNM_PATHNAME) == 0) return;
    if (std::ranges::count(name, '/') == 1) others_seen_ = 0;
    try {
      walk(name);
    } catch (const Error&) {
      found_.others.push_back(name);
    }
  }

  void add_file(const std::string& name) {
    const bool is_proof = weights_.contains(name) || is_named_as_weights(name) || was_written_as(folder_ / name, name);
    has_checkpoint_ = has_checkpoint_ || is_proof;
    if (is_proof || companions_.contains(name) || is_own_by_name(name) || is_one_of(tracker_names, name)) {
      found_.own.push_back(name);
    } else if (is_paper(name)) {
      papers_.push_back(name);
    } else {
      found_.others.push_back(name);
      ++others_seen_;
    }
  }

  Location folder_;
  bool is_marked_;
  /// With a closing slash, if the weights are in a subfolder.
  std::string weights_folder_;
  std::set<std::string> weights_;
  std::set<std::string> companions_;
  Occupant found_;
  /// A model card, a trainer's state and the like. They go if the folder is replaced, but not if only its files are.
  std::vector<std::string> papers_;
  bool has_checkpoint_ = false;
  /// In the subfolder that is being walked.
  std::size_t others_seen_ = 0;
};

/// Those of the others that are steps of a training run.
std::vector<std::string> steps_beside(const Location& target, const Occupant& occupant) {
  std::vector<std::string> steps;
  std::ranges::copy_if(occupant.others, std::back_inserter(steps), [&](const std::string& name) {
    if (occupant.own.empty() || !name.ends_with('/')) return false;
    const Location folder = (target / name).parent_path();
    // A trainer may give a step any name.
    return has_file(folder, step_in(folder) || finality_of(folder) > 0 ? is_weights_file : is_rank_file, 1);
  });
  return steps;
}

/// Those of the others that are named as weights of the checkpoint's model, and would pass for its successor's.
std::vector<std::string> weights_beside(const Occupant& occupant) {
  std::vector<std::string> names;
  std::ranges::copy_if(occupant.others, std::back_inserter(names), [](const std::string& name) {
    const auto weights = weights_name(name);
    return weights && !contains(name, '/') && !is_rank_file(name) &&
           (weights->role() != WeightsName::Role::none || name_fits(name, {"model[-_]*.safetensors"}));
  });
  return names;
}

Occupant look_at(const Registry& registry, const Incoming& incoming) {
  const Location& target = incoming.target;
  if (!is_directory(target)) {
    // One file of several would take the others' worth with it.
    const Checkpoint lone = is_regular_file(target) ? checkpoint_at(registry, target) : Checkpoint{};
    if (lone.files.size() == 1 && !lone.tensors.empty()) return {.own = std::vector<std::string>(1, target.filename())};
    return {.others = std::vector<std::string>(1, target.filename())};
  }
  const Location folder = weakly_canonical(absolute(target));
  Survey survey(folder, incoming);
  if (Occupant by_name = survey.look(); by_name.others.empty()) return by_name;
  if (const Checkpoint read = checkpoint_at(registry, folder); !read.files.empty()) survey.add_checkpoint(read);
  survey.add_companions(incoming.indexes());
  return survey.look();
}

}  // namespace

Checkpoint checkpoint_at(const Registry& registry, const Location& path) {
  try {
    return discover(registry, path, {}).checkpoint;
  } catch (const Error&) {
    return {};
  } catch (const fs::filesystem_error&) {
    return {};
  }
}

Occupant survey_place(const Registry& registry, const Incoming& incoming) {
  Occupant occupant = look_at(registry, incoming);
  if (!incoming.is_share) return occupant;
  occupant.steps = steps_beside(incoming.target, occupant);
  occupant.further_weights = weights_beside(occupant);
  return occupant;
}

}  // namespace shardwright::huggingface
