// check: one checkpoint's integrity, and its values against another's.
#include <fmt/format.h>

#include <cmath>
#include <map>
#include <mutex>

#include "base/buffer.hpp"
#include "base/text.hpp"
#include "commands/commands.hpp"
#include "formats/side_files.hpp"
#include "job/input.hpp"
#include "transfer/bands.hpp"
#include "transfer/convert.hpp"
#include "transfer/diagnosis.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t max_problems_shown = 30;
/// Finding a cause reads a tensor several times more.
constexpr std::size_t max_diagnosed = 64;

using Problems = std::vector<std::string>;

/// One checkpoint's tensors: the model's, then those of its training state.
struct Contents {
  std::vector<const StoredTensor*> tensors;
  std::vector<std::shared_ptr<const Source>> sources;
  /// All that reads the files, and so can find damage.
  std::vector<std::shared_ptr<const StoredSource>> stored;
  /// Owns the tensors that the job changed.
  std::vector<StoredTensor> changed{};
  /// How many of them are to be compared.
  std::size_t compared = 0;
};

/// A tensor to read, and the one to compare it with, if any.
struct Pair {
  const StoredTensor* tensor;
  const Source* source;
  const StoredTensor* other_tensor = nullptr;
  const Source* other_source = nullptr;
  Difference difference{};

  bool is_comparable() const {
    return other_tensor != nullptr && other_tensor->shape == tensor->shape &&
           (other_tensor->dtype == tensor->dtype ||
            (is_convertible(other_tensor->dtype) && is_convertible(tensor->dtype)));
  }
};

/// With `is_changed`, the model is as the job would write it: dequantised, or with its adapter folded in.
Contents contents_of(const Input& input, bool is_changed, bool with_state, Problems& problems) {
  Contents contents{{}, {}, input.sources()};
  if (is_changed) {
    for (const auto& parameter : input.plan_whole().parameters) {
      contents.changed.push_back({parameter->name, parameter->dtype, parameter->shape()});
      contents.sources.push_back(parameter->source);
    }
  } else {
    contents.sources.assign(input.sources().begin(), input.sources().end());
  }
  for (const StoredTensor& tensor : is_changed ? contents.changed : input.checkpoint().tensors)
    contents.tensors.push_back(&tensor);
  contents.compared = contents.tensors.size();
  if (!with_state) return contents;
  try {
    for (const auto& source : input.training_sources()) {
      contents.tensors.push_back(&input.training_state().items[contents.sources.size() - contents.compared].tensor);
      contents.sources.push_back(source);
      contents.stored.push_back(source);
    }
  } catch (const Error& problem) {
    problems.emplace_back(problem.what());
  }
  return contents;
}

void check_files(const Input& input, Problems& problems) {
  const Checkpoint& checkpoint = input.checkpoint();
  if (const std::string missing = input.absence(); !missing.empty()) {
    problems.push_back(fmt::format("{}: {}", input.label(), missing));
  } else {
    input.require_weights();
  }
  for (const SideFile& side : checkpoint.side_files) {
    if (!side.checksum) continue;
    std::string problem =
        fs::exists(checkpoint.folder / side.name)
            ? side_file_problem(checkpoint, side, stream_side_file(checkpoint, side, [](auto, auto) {}))
            : fmt::format("{} is missing", (checkpoint.folder / side.name).string());
    if (!problem.empty()) problems.push_back(std::move(problem));
  }
}

/// Finds a checkpoint's tensors by name. One side may store a tied tensor under both its names and the other under one.
class Finder {
 public:
  Finder(const Input& input, const Contents& contents) : input_(input) {
    for (std::size_t t = 0; t < contents.compared; ++t) numbers_[contents.tensors[t]->name] = t;
  }

  bool stores(const std::string& name) const { return numbers_.contains(name); }

  std::optional<std::size_t> find(const std::string& name) {
    if (stores(name)) return numbers_[name];
    const auto tied = tree().find_as<Parameter>(name);
    return tied && stores(tied->name) ? std::optional(numbers_[tied->name]) : std::nullopt;
  }

 private:
  const Module& tree() {
    try {
      if (!tree_) tree_ = input_.model(input_.family(), {}).root;
    } catch (const Error&) {
      tree_ = std::make_shared<Module>();  // What does not fit its family has no ties to go by.
    }
    return *tree_;
  }

  const Input& input_;
  std::map<std::string, std::size_t> numbers_;
  std::shared_ptr<Module> tree_;
};

void match_tensors(std::vector<Pair>& pairs, const Contents& ours, const Contents& theirs, const Input& input,
                   const Input& other, Problems& problems) {
  Finder in_ours(input, ours);
  Finder in_theirs(other, theirs);
  for (Pair& pair : pairs) {
    if (const auto number = in_theirs.find(pair.tensor->name)) {
      pair.other_tensor = theirs.tensors[*number];
      pair.other_source = theirs.sources[*number].get();
    } else {
      problems.push_back(fmt::format("{}: it is missing from {}", pair.tensor->name, other.label()));
    }
  }
  for (std::size_t t = 0; t < theirs.compared; ++t) {
    const std::string& name = theirs.tensors[t]->name;
    if (in_ours.stores(name)) continue;
    if (const auto number = in_ours.find(name)) {
      pairs.push_back({ours.tensors[*number], ours.sources[*number].get(), theirs.tensors[t], theirs.sources[t].get()});
    } else {
      problems.push_back(fmt::format("{}: it is missing from {}", name, input.label()));
    }
  }
}

std::string how_it_differs(const Pair& pair) {
  const StoredTensor& ours = *pair.tensor;
  const StoredTensor& theirs = *pair.other_tensor;
  if (ours.shape != theirs.shape)
    return fmt::format("its shape is {}, against {}", bracketed(ours.shape), bracketed(theirs.shape));
  if (!pair.is_comparable())
    return fmt::format("its dtype is {}, against {}", name_of(ours.dtype), name_of(theirs.dtype));
  return to_string(pair.difference) +
         (ours.dtype == theirs.dtype ? ""
                                     : fmt::format(" ({} against {})", name_of(ours.dtype), name_of(theirs.dtype)));
}

/// Returns them as data too. `explained` gets the same problems, with their likely causes.
Data::List add_differences(const std::vector<Pair>& pairs, Work& work, Problems& problems, Problems& explained) {
  std::vector<const Pair*> unequal;
  std::vector<Mismatch> mismatches;
  for (const Pair& pair : pairs) {
    if (pair.other_tensor == nullptr || (pair.is_comparable() && pair.difference.elements == 0)) continue;
    unequal.push_back(&pair);
    if (mismatches.size() < max_diagnosed)
      mismatches.push_back({{pair.tensor, pair.source}, {pair.other_tensor, pair.other_source}});
  }
  std::vector<std::string> causes = likely_causes(mismatches, work);
  causes.resize(unequal.size());
  Data::List differences;
  for (const Pair* pair : unequal) {
    const std::string& cause = causes[differences.size()];
    problems.push_back(fmt::format("{}: {}", pair->tensor->name, how_it_differs(*pair)));
    explained.push_back(problems.back() + (cause.empty() ? "" : "; likely cause: " + cause));
    const bool has_size = pair->is_comparable() && std::isfinite(pair->difference.largest);
    differences.push_back({{"tensor", pair->tensor->name},
                           {"largest", has_size ? Data(pair->difference.largest) : Data()},
                           {"cause", cause.empty() ? Data() : Data(cause.substr(0, cause.find(" (")))}});
  }
  return differences;
}

/// With `rounded`, the job itself cast the weights, so the other side is rounded in the same way first.
void read_all(std::vector<Pair>& pairs, bool rounded, Work& work) {
  std::vector<Bands> bands;
  bands.reserve(pairs.size());
  for (const Pair& pair : pairs) bands.emplace_back(pair.tensor->shape, pair.tensor->dtype);
  std::vector<std::array<Buffer, 3>> scratch(work.threads());
  std::mutex mutex;
  for_each_band(bands, "checking", work, [&](std::size_t t, const Region& band, std::size_t thread) {
    Pair& pair = pairs[t];
    const DType dtype = pair.tensor->dtype;
    const std::span<std::byte> ours = scratch[thread][0].take(bytes_of(dtype, count(band)));
    pair.source->read(band, ours);
    if (!pair.is_comparable()) return;
    DType other_dtype = pair.other_tensor->dtype;
    std::span<std::byte> theirs = scratch[thread][1].take(bytes_of(other_dtype, count(band)));
    pair.other_source->read(band, theirs);
    if (rounded && other_dtype != dtype) {
      const std::span<std::byte> converted = scratch[thread][2].take(std::ssize(ours));
      convert(std::exchange(other_dtype, dtype), std::exchange(theirs, converted), dtype, converted);
    }
    const Difference difference = Difference::between(dtype, ours, other_dtype, theirs);
    const std::lock_guard lock(mutex);
    pair.difference += difference;
  });
}

void add_damage(const Contents& contents, Problems& problems) {
  for (const auto& source : contents.stored) {
    for (std::string& problem : source->problems()) problems.push_back(std::move(problem));
  }
}

std::string verdict(const Input& input, const Input* other, const Problems& problems, std::size_t checked,
                    std::int64_t bytes) {
  if (!problems.empty()) {
    std::string text = fmt::format("{}: {}{}\n", input.label(), plural(std::ssize(problems), "problem"),
                                   other != nullptr ? " against " + other->label() : "");
    for (std::size_t p = 0; p < std::min(problems.size(), max_problems_shown); ++p)
      text += "  " + one_line(problems[p]) + "\n";
    if (problems.size() > max_problems_shown)
      text += fmt::format("  and {} more, which --json lists\n", problems.size() - max_problems_shown);
    return text;
  }
  const std::string size = fmt::format("{}, {}", plural(std::int64_t(checked), "tensor"), human_bytes(bytes));
  if (other != nullptr) return fmt::format("{} equals {}: {}\n", input.label(), other->label(), size);
  return fmt::format("{} is {}: {}\n", input.label(),
                     has_checksums(input.checkpoint()) ? "intact" : "complete (its format has no checksums)", size);
}

}  // namespace

Result check_command(const Context& context) {
  const Input input(context, "model", {.throw_on_damage = false});
  const auto other = context.settings.has("against")
                         ? std::make_unique<Input>(context, "against", ReadOptions{.throw_on_damage = false})
                         : nullptr;
  Problems problems;
  check_files(input, problems);
  if (other) check_files(*other, problems);

  const bool with_state = !context.settings.flag("weights_only");
  Contents ours = contents_of(input, false, with_state, problems);
  const bool is_changed = context.settings.has("adapter") || context.settings["output"].flag("dequantise");
  Contents theirs = other ? contents_of(*other, is_changed, with_state, problems) : Contents();
  if (ours.tensors.size() > ours.compared && theirs.tensors.size() > theirs.compared) {
    ours.compared = ours.tensors.size();
    theirs.compared = theirs.tensors.size();
  } else if (other && ours.tensors.size() + theirs.tensors.size() > ours.compared + theirs.compared) {
    context.work.note("only one of the two has training state, so only the models are compared");
  }

  std::vector<Pair> pairs;
  std::int64_t bytes = 0;
  for (std::size_t t = 0; t < (other ? ours.compared : ours.tensors.size()); ++t) {
    pairs.push_back({ours.tensors[t], ours.sources[t].get()});
    bytes += bytes_of(ours.tensors[t]->dtype, count(ours.tensors[t]->shape));
  }
  // With a rank missing, every tensor would only repeat that news.
  if (input.checkpoint().absent.empty() && (!other || other->checkpoint().absent.empty())) {
    if (other) match_tensors(pairs, ours, theirs, input, *other, problems);
    read_all(pairs, context.settings["output"].has("dtype"), context.work);
    input.require_unchanged();
    for (const Contents* contents : {&ours, &theirs}) add_damage(*contents, problems);
  }
  Problems explained = problems;
  Data::List differences = add_differences(pairs, context.work, problems, explained);
  return {problems.empty(),
          {{"ok", problems.empty()},
           {"tensor_count", pairs.size()},
           {"bytes", bytes},
           {"problems", problems},
           {"differences", std::move(differences)}},
          verdict(input, other.get(), explained, pairs.size(), bytes)};
}

}  // namespace shardwright
