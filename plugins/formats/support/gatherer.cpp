#include "gatherer.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <shardwright/files.hpp>
#include <unordered_set>

namespace shardwright {
namespace {

using pickle::Value;

constexpr std::size_t max_visits = 5'000'000;
constexpr std::size_t max_name_bytes = 1024;
constexpr std::size_t max_value_bytes = 32 << 20;
constexpr std::int64_t spare_repeated_leaves = 20'000;
constexpr std::size_t max_absent_files = 1 << 16;

[[noreturn]] void too_many(std::int64_t limit, const std::string& what) {
  throw Error("it has more than " + std::to_string(limit) + " " + what);
}

/// Shared parts can make a small pickle unfold without end, so what is met again may only about double the rest.
class Walk {
 public:
  Walk(StatePath path, std::function<void(const StatePath&, const Value&)> visit)
      : path_(std::move(path)), visit_(std::move(visit)) {}

  void enter(const Value& value, std::size_t name_bytes = 0, bool is_repeat = false) {
    if (std::ranges::count(open_, &value) > 0) return;
    if (name_bytes > max_name_bytes) too_many(max_name_bytes, "bytes in a name");
    if (!is_branch(value, 0)) {
      if (++leaves_ > max_tensors) too_many(max_tensors, "tensors and other values");
      if (is_repeat && 2 * ++repeated_leaves_ > leaves_ + spare_repeated_leaves)
        too_many(spare_repeated_leaves, "values in parts that only repeat");
      return visit_ ? visit_(path_, value) : void();
    }
    if (std::ssize(open_) == pickle::max_depth)
      throw Error("its state nests deeper than " + std::to_string(pickle::max_depth) + " levels");
    is_repeat = !met_.insert(&value).second;
    open_.push_back(&value);
    const std::size_t step = value.is_mapping() ? 2 : 1;
    for (std::size_t i = 0; i + step <= value.items.size(); i += step) {
      if (visit_) path_.push_back(step == 1 ? Data(i) : Data(key_text(*value.items[i], i / 2)));
      enter(*value.items[i + step - 1], name_bytes + 1 + (step == 1 ? 0 : value.items[i]->text.size()), is_repeat);
      if (visit_) path_.pop_back();
    }
    open_.pop_back();
  }

 private:
  static std::string key_text(const Value& key, std::size_t position) {
    if (key.kind == Value::Kind::text) return key.as_text();
    return key.kind == Value::Kind::integer ? std::to_string(key.number) : "#" + std::to_string(position);
  }

  bool is_branch(const Value& value, int depth) {
    if (++visits_ > max_visits) too_many(max_visits, "parts in its state");
    if (value.is_mapping()) return !value.items.empty() || !value.has_storage;
    if (value.kind != Value::Kind::list || depth == pickle::max_depth) return false;
    return std::ranges::any_of(value.items, [&](const Value* item) {
      return item != &value && (torch::is_tensor(*item) || is_branch(*item, depth + 1));
    });
  }

  StatePath path_;
  std::function<void(const StatePath&, const Value&)> visit_;
  std::vector<const Value*> open_;
  std::unordered_set<const Value*> met_;
  std::size_t visits_ = 0;
  std::int64_t leaves_ = 0;
  std::int64_t repeated_leaves_ = 0;
};

std::string described(DType dtype, const Shape& shape) {
  return std::string(name_of(dtype)) + " " + Data(shape).json();
}

/// Whether a key on the path names something that trainers save beside a model. A module's dotted name never does.
bool is_bookkeeping(const StatePath& path) {
  constexpr std::array words{"args",  "callback", "hparam", "hyper_param", "loader", "loop",
                             "optim", "random",   "rng",    "sampler",     "scaler", "scheduler"};
  return std::ranges::any_of(path, [&](const Data& key) {
    if (!key.is_text() || key.as_text().find('.') != std::string::npos) return false;
    return std::ranges::any_of(words, [&](const char* word) { return key.as_text().find(word) != std::string::npos; });
  });
}

/// These hold tensors under their parameters' names, which are no further part of the model.
constexpr std::array copy_keys{"optimizer", "frozen_param_fragments", "ema", "model_ema", "ema_model"};

bool holds_weights(const std::string& key, const pickle::Value& value) {
  bool found = false;
  for_each_leaf(value, StatePath(1, key), [&](const StatePath& path, const pickle::Value& leaf) {
    const std::string name = dotted(path);
    found = found || (torch::is_tensor(leaf) && (name.ends_with("weight") || name.ends_with("bias")));
  });
  return found;
}

}  // namespace

void for_each_leaf(const Value& state, StatePath path,
                   const std::function<void(const StatePath&, const Value&)>& visit) {
  // A first walk that visits nothing meets the limits before any memory is spent.
  Walk({}, nullptr).enter(state);
  Walk(std::move(path), visit).enter(state);
}

std::optional<Shape> numbers_in(std::string_view name, std::string_view pattern) {
  Shape numbers;
  for (const char wanted : pattern) {
    std::size_t used = name.starts_with(wanted) ? 1 : 0;
    if (wanted == '#') {
      std::uint32_t number = 0;
      const auto [end, problem] = std::from_chars(name.data(), name.data() + name.size(), number);
      used = problem == std::errc() && number < Mesh::max_ranks ? static_cast<std::size_t>(end - name.data()) : 0;
      numbers.push_back(number);
    }
    if (used == 0) return std::nullopt;
    name.remove_prefix(used);
  }
  return name.empty() ? std::optional(numbers) : std::nullopt;
}

std::vector<std::pair<std::string, Shape>> numbered_files(const Location& folder, std::string_view pattern) {
  std::vector<std::pair<std::string, Shape>> found;
  if (!is_directory(folder)) return found;
  for (const Location& path : list_folder(folder)) {
    if (auto numbers = numbers_in(path.filename().native(), pattern)) found.emplace_back(path.filename(), *numbers);
  }
  return found;
}

std::string padded(std::int64_t number, std::size_t digits) {
  const std::string text = std::to_string(number);
  return std::string(digits - std::min(digits, text.size()), '0') + text;
}

Region box(const Shape& offsets, const Shape& sizes) {
  if (offsets.size() != sizes.size()) throw Error("a piece's offsets and sizes differ in number");
  Region region(sizes.size());
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (offsets[d] < 0 || sizes[d] > INT64_MAX - offsets[d]) throw Error("a piece's offset is out of range");
    append(region[d], {offsets[d], offsets[d] + sizes[d]});
  }
  return region;
}

void add_planned_tensors(const Plan& plan, Checkpoint& output,
                         const std::function<std::vector<Piece>(const PlannedTensor&)>& pieces_of) {
  std::map<std::tuple<const Shape&, const Spec&, const Shape&, const Member&>, std::size_t> firsts;
  SharedRegions regions;
  output.tensors.reserve(output.tensors.size() + plan.tensors.size());
  for (const PlannedTensor& planned : plan.tensors) {
    const auto [first, is_new] = firsts.try_emplace(
        std::tie(planned.shape, planned.spec, planned.stages, planned.member), output.tensors.size());
    std::vector<Piece> pieces = is_new ? pieces_of(planned) : output.tensors[first->second].pieces;
    for (std::size_t p = 0; p < pieces.size() && is_new; ++p) pieces[p].region = regions.of(pieces[p].region);
    output.tensors.push_back({planned.name, planned.dtype, planned.shape, std::move(pieces)});
  }
}

void add_pieces_by_rank(const Plan& plan, Checkpoint& output) {
  add_planned_tensors(plan, output, [&](const PlannedTensor& planned) {
    std::vector<Piece> pieces;
    for (std::int64_t rank = 0; rank < plan.mesh.ranks(); ++rank) {
      if (auto region = plan.region(planned, rank)) pieces.push_back({*region, static_cast<std::size_t>(rank)});
    }
    return pieces;
  });
}

Gatherer::Gatherer(const Location& folder, std::string naming) {
  checkpoint_.folder = folder;
  checkpoint_.provenance = Provenance{.naming = std::move(naming), .side_folder = folder};
}

std::optional<std::size_t> Gatherer::add_file(const std::string& name, std::optional<std::int64_t> rank) {
  const Location path = checkpoint_.folder / name;
  if (!is_regular_file(path)) {
    // One file's name can claim a million others.
    if (checkpoint_.absent.size() == max_absent_files)
      throw Error(checkpoint_.folder.string() + " lacks more than " + std::to_string(max_absent_files) +
                  " of its files, the first being " + checkpoint_.absent.front().name);
    checkpoint_.absent.push_back({name, 0, rank});
    return std::nullopt;
  }
  checkpoint_.files.push_back({name, file_size(path), rank});
  return checkpoint_.files.size() - 1;
}

void Gatherer::add_archive(const std::string& name, std::optional<std::int64_t> rank,
                           const std::function<void(const torch::Archive&, std::size_t)>& use,
                           const AwaitTurn& await_turn) {
  const Location path = checkpoint_.folder / name;
  std::optional<torch::Archive> archive;
  std::exception_ptr failure;
  try {
    if (is_regular_file(path)) torch::reading(path, [&] { archive.emplace(path, std::nullopt, await_turn); });
  } catch (const Error&) {
    // A damaged file is listed all the same, for a format that can do without it.
    failure = std::current_exception();
  }
  if (await_turn) await_turn();
  const auto file = add_file(name, rank);
  if (failure) std::rethrow_exception(failure);
  if (!file) return;
  torch::reading(path, [&] {
    if (!archive) throw Error("it appeared while its folder was being read");
    use(*archive, *file);
  });
  add_crcs(*file, archive->records());
}

void Gatherer::add_archives(Range ranks, const std::function<std::string(std::int64_t)>& name_of,
                            const std::function<void(const torch::Archive&, std::int64_t, std::size_t)>& use) {
  side_by_side(checkpoint_.folder, ranks.size(), [&](std::size_t item, const AwaitTurn& await_turn) {
    const std::int64_t rank = ranks.begin + static_cast<std::int64_t>(item);
    const auto use_rank = [&](const torch::Archive& archive, std::size_t file) { use(archive, rank, file); };
    if (const std::string name = name_of(rank); !name.empty()) add_archive(name, rank, use_rank, await_turn);
  });
}

void Gatherer::claim(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (is_regular_file(checkpoint_.folder / name)) add_file(name);
  }
}

StoredTensor& Gatherer::tensor(const StatePath& path, DType dtype, const Shape& shape) {
  const std::string name = dotted(path);
  const auto [number, is_new] = numbers_.try_emplace(name, checkpoint_.tensors.size());
  if (is_new) {
    if (std::ssize(numbers_) > max_tensors) too_many(max_tensors, "tensors");
    bytes_of(dtype, count(shape));  // Throws if the sizes overflow.
    checkpoint_.tensors.push_back({name, dtype, shape});
    if (path.size() > 1) checkpoint_.entries[name].path = path;
  }
  StoredTensor& found = checkpoint_.tensors[number->second];
  if (found.dtype != dtype || found.shape != shape) {
    throw Error(name + " is " + described(dtype, shape) + " here, but " + described(found.dtype, found.shape) + " in " +
                (found.pieces.empty() ? "another file" : checkpoint_.files[found.pieces.front().file].name));
  }
  return found;
}

void Gatherer::add_whole(const StatePath& path, const torch::Tensor& stored, std::size_t file) {
  tensor(path, stored.dtype, stored.shape).pieces.push_back(stored.piece(regions_.of(whole(stored.shape)), file));
}

void Gatherer::add_value(const StatePath& path, const opcodes::Code& value, std::size_t file) {
  std::string bytes = torch::saved(value);
  const Shape shape{std::ssize(bytes)};
  std::vector<Piece>& pieces = tensor(path, DType::u8, shape).pieces;
  if (!pieces.empty() && pieces.front().literal == bytes) return;
  value_bytes_ += bytes.size();
  pieces.push_back({.region = whole(shape), .file = file, .literal = std::move(bytes)});
  checkpoint_.entries[dotted(path)] = {path, true};
}

void Gatherer::add_leaf(const StatePath& path, const Value& leaf, const torch::Archive& archive, std::size_t file) {
  if (!torch::is_tensor(leaf)) {
    if (leaf.has_storage)
      return account_for_tensors_in(
          path, leaf.name().empty() ? "a tuple, a set or a bare storage" : "a pickled " + std::string(leaf.name()));
    if (value_bytes_ > max_value_bytes) {
      const StatePath rest{"other", "values"};
      add_problem(rest, path_of(file).string() + " has more than 32 MiB of values beside its tensors");
      checkpoint_.entries[dotted(rest)].is_opaque = true;
      return;
    }
    if (const auto code = opcodes::of(leaf)) return add_value(path, *code, file);
    value_bytes_ += max_value_bytes / 64;  // Finding that out may have taken as long as copying.
    return leave_out(dotted(path), "a Python object without tensors, which holds itself or is too large to copy");
  }
  std::optional<torch::Tensor> stored;
  try {
    stored = archive.tensor(leaf);
  } catch (const Error& problem) {
    return add_problem(path, path_of(file).string() + ": " + problem.what());
  }
  add_whole(path, *stored, file);
  if (!torch::has_tensor_attributes(leaf)) return;
  StatePath attributes = path;
  attributes.emplace_back("__dict__");
  account_for_tensors_in(attributes, "a tensor's attributes");
}

void Gatherer::account_for_tensors_in(const StatePath& path, const std::string& holder) {
  if (is_bookkeeping(path)) return leave_out(dotted(path), "a trainer's bookkeeping, with tensors inside " + holder);
  object(dotted(path), "it has tensors inside " + holder + ", and only those in dicts and lists are read",
         "save them in a dict, as state_dict() gives for a module");
}

void Gatherer::add_state(const StatePath& path, const Value& state, const torch::Archive& archive, std::size_t file) {
  for_each_leaf(state, path, [&](const StatePath& at, const Value& leaf) { add_leaf(at, leaf, archive, file); });
}

void Gatherer::add_problem(const StatePath& path, const std::string& problem) {
  if (!numbers_.contains(dotted(path))) tensor(path, DType::u8, {0});
  StateEntry& entry = checkpoint_.entries[dotted(path)];
  entry.path = path;
  if (entry.problem.empty()) entry.problem = problem;
}

void Gatherer::add_crcs(std::size_t file, const std::vector<zip::Record>& records) {
  files_with_crcs_.insert(file);
  for (const auto& [bytes, crc] : records) {
    if (crc != 0) checkpoint_.files[file].extents.push_back({bytes, crc, ChecksumKind::crc32});
  }
}

Checkpoint Gatherer::finish() {
  std::vector<std::size_t> rest;
  for (std::size_t file = 0; file < checkpoint_.files.size(); ++file) {
    if (!files_with_crcs_.contains(file)) rest.push_back(file);
  }
  side_by_side(checkpoint_.folder, rest.size(), [&](std::size_t item, const AwaitTurn& await_turn) {
    const std::vector<zip::Record> records = zip::records_of_file(path_of(rest[item]), await_turn);
    await_turn();
    add_crcs(rest[item], records);
  });
  return std::move(checkpoint_);
}

void Gatherer::leave_out(const std::string& name, const std::string& why) {
  if (accounted_.emplace(name, why).second) checkpoint_.account.left_out.push_back({name, why});
}

void Gatherer::object(const std::string& name, const std::string& why, const std::string& works) {
  if (accounted_.emplace(name, why).second) checkpoint_.account.objections.push_back({name, why, works});
}

void Gatherer::account_for_other_keys(const pickle::Value& state,
                                      const std::function<bool(const std::string&)>& is_read) {
  for (const auto& [name, value] : state.entries()) {
    const std::string key(name->text);
    if (key.empty() || value->is_none() || is_read(key)) continue;
    if (std::ranges::count(copy_keys, key) == 0 && holds_weights(key, *value)) {
      object(key, "the training script saved these weights beside the model's");
    } else {
      leave_out(key, "the trainer's bookkeeping");
    }
  }
}

void Gatherer::note(const std::string& text) {
  constexpr std::size_t max_notes = 20;
  std::vector<std::string>& notes = checkpoint_.notes;
  if (notes.size() < max_notes && std::ranges::count(notes, text) == 0) notes.push_back(text);
}

}  // namespace shardwright
