#include "checkpoint/namings/naming_read.hpp"

#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>
#include <unordered_map>

#include "checkpoint/namings/copies.hpp"
#include "checkpoint/namings/shift.hpp"

namespace shardwright {
namespace {

/// Enough for a constant that was stored in bf16.
constexpr double constant_tolerance = 0.01;

void place(const Convention& convention, const Convention::Match& match, const Checkpoint& checkpoint,
           StoredTensor& tensor) {
  const Mesh& mesh = *checkpoint.provenance->unplaced;
  const Shape local = tensor.shape;
  const auto cut = convention.cut(match, local);
  if (!cut) return;
  const auto& [dim, grain] = *cut;
  tensor.shape[dim] = checked_multiply(local[dim], mesh.size("tp"));
  if (match.mapping->entry.has("repeats")) {
    const Shape rows = convention.part_rows(match, tensor.shape[dim]);
    tensor.shape[dim] = std::accumulate(rows.begin(), rows.end(), std::int64_t{0}, checked_add);
  }
  Spec spec = Spec::replicated(local.size());
  spec.dims[dim].push_back({{"tp"}, grain});
  for (Piece& piece : tensor.pieces) {
    const StoredFile& file = checkpoint.files[piece.file];
    piece.region = region_of(spec, tensor.shape, mesh, file.rank.value_or(0));
    if (shape_of(piece.region) == local) continue;
    throw Error(fmt::format("{} has the shape {} in {}", tensor.name, bracketed(local),
                            (checkpoint.folder / file.name).string()),
                {.cause = fmt::format("on {} ranks, the config gives {}; a last rank's file may be missing",
                                      mesh.size("tp"), bracketed(shape_of(piece.region))),
                 .works = "all the files, with the config.json that belongs to them; or with none, and --base MODEL"});
  }
}

bool is_whole(const View& view, const StoredTensor& stored) {
  return view.shape == stored.shape && view.rows.size() == 1 && !view.is_transposed;
}

bool is_partial(const View& view) {
  std::int64_t rows = 0;
  for (const Segment& segment : view.rows) rows += segment.size;
  return rows < view.shape.front();
}

/// Two stored tensors that hold one logical tensor become its replicas, and so are compared.
void add_view(const View& view, const std::string& name, const StoredTensor& stored, std::vector<StoredTensor>& tensors,
              std::unordered_map<std::string, std::size_t>& numbers) {
  const auto [number, is_new] = numbers.emplace(name, tensors.size());
  if (is_new) tensors.push_back({name, stored.dtype, view.logical_shape()});
  StoredTensor& logical = tensors[number->second];
  if (logical.dtype != stored.dtype || logical.shape != view.logical_shape())
    throw Error(fmt::format("{} should repeat {}, but has another dtype or shape", stored.name, name));
  for (Piece& piece : is_whole(view, stored) ? std::vector(stored.pieces) : pieces_through(view, stored))
    logical.pieces.push_back(std::move(piece));
}

View unchanged(const StoredTensor& stored) { return {stored.name, {}, {Segment{}}, stored.shape}; }

/// A constant is dropped, which is harmless only if the config gives the same values.
bool is_as_configured(const Convention& convention, const Convention::Match& match,
                      const std::shared_ptr<const OpenCheckpoint>& files, const StoredTensor& tensor) {
  const auto [shape, expected] = convention.constant(*match.mapping);
  if (count(tensor.shape) != count(shape) || !is_convertible(tensor.dtype)) return false;
  std::vector<std::byte> bytes(static_cast<std::size_t>(bytes_of(tensor.dtype, count(shape))));
  StoredSource(files, tensor, {.compare_replicas = false, .throw_on_damage = false}).read(whole(tensor.shape), bytes);
  for (std::int64_t i = 0; i < count(shape); ++i) {
    const double wanted = expected[static_cast<std::size_t>(i) % expected.size()];
    const double value = number_at(tensor.dtype, bytes.data(), i).value_or(0);
    if (std::fabs(value - wanted) > constant_tolerance * std::fabs(wanted) + 1e-7) return false;
  }
  return true;
}

void account_for_constant(const Convention& convention, const std::string& name, bool is_expected, Account& account) {
  if (is_expected) return account.leave_out(name, "a constant whose values the config gives");
  const std::string why =
      "it has other values than the config gives, and under the model's own names there is no place for it";
  if (convention.facts().derived) {
    throw Error("no config.json can be derived",
                {.cause = fmt::format("{}: {}", name, why), .works = "--base MODEL, or --names stored"});
  }
  account.object(name, why, "--base with the model that was trained, or --names stored");
}

/// Under the trainer's name no loader would read it, and the block would compute something else.
void object_if_in_block(const Convention& convention, const std::vector<NamePattern>& blocks, const std::string& name,
                        Account& account) {
  if (std::ranges::none_of(blocks, [&](const NamePattern& block) { return block.match(name).has_value(); })) return;
  account.object(name, fmt::format("it is part of a block, and the naming `{}` does not know it", convention.name()),
                 "--names stored, which keeps the trainer's tensors; or a naming that extends this one");
}

/// Under a tie, the head's mapping holds the table. That is right only if the head is the one copy.
Convention untied_if_both_are_stored(const Convention& convention, const Checkpoint& checkpoint) {
  Facts facts = convention.facts();
  facts.untied = true;
  const Convention untied = convention.with(std::move(facts));
  const auto held = [](const Convention& by, const StoredTensor& tensor) {
    const auto match = by.match(tensor.name);
    return match && match->stacked.empty() ? match->mapping->holds.front().front().fill(match->captures) : tensor.name;
  };
  if (!convention.holds("tied")) return convention;
  std::set<std::string> tables;
  std::set<std::string> others;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    const std::string name = held(convention, tensor);
    (name == held(untied, tensor) ? others : tables).insert(name);
  }
  return std::ranges::any_of(tables, [&](const std::string& name) { return others.contains(name); }) ? untied
                                                                                                     : convention;
}

/// An item with its parameter's shape is viewed as that is. Any other goes to each logical tensor as it is.
void view_items(const std::map<std::string, std::pair<Shape, std::vector<View>>>& by_parameter, TrainingState& state) {
  std::vector<TrainingState::Item> items;
  std::map<std::string, std::size_t> numbers;
  for (TrainingState::Item& item : state.items) {
    if (!item.owner || !by_parameter.contains(item.owner->parameter)) {
      items.push_back(std::move(item));
      continue;
    }
    const auto& [shape, views] = by_parameter.at(item.owner->parameter);
    for (const View& view : views) {
      const bool is_viewed = item.tensor.shape == shape && !item.entry.is_opaque && !is_whole(view, item.tensor);
      const auto [number, is_new] = numbers.emplace(item.owner->with(view.name), items.size());
      if (is_new) items.push_back(item.moved(view.name));
      StoredTensor& tensor = items[number->second].tensor;
      if (is_new && is_viewed) tensor = {tensor.name, tensor.dtype, view.logical_shape()};
      // Several stored tensors may each hold some rows of one logical tensor.
      if (is_viewed && (is_new || (is_partial(view) && tensor.shape == view.logical_shape())))
        std::ranges::move(pieces_through(view, item.tensor), std::back_inserter(tensor.pieces));
    }
  }
  state.items = std::move(items);
}

void note_padding(const Convention& convention, const Convention::Match& match, const std::vector<View>& views,
                  Viewed& viewed) {
  // A multiple that is always 1 lets a tensor have more rows than the config counts, and pads nothing.
  const Data& multiple = match.mapping->entry["padded"];
  if (multiple.is_null() || multiple == Data(1)) return;
  const Data known = convention.compute(multiple);
  for (const View& view : views) viewed.padded[view.name] = known.is_null() ? 0 : known.as_count();
}

void note_recasting(const Convention& convention, const Convention::Match& match, const Recasting& recasting,
                    const std::vector<View>& views, const Data& given, Recovery& recovery, Account& account) {
  for (const View& view : views) {
    Recast recast(convention, match, recasting, view.name);
    if (recast.is_plain() && given.is_null()) continue;
    if (!recasting.values.is_null() && !given.has("values"))
      account.change(view.name, fmt::format("computed from {}, whose rounding may show in its last bits", match.name));
    recovery.recast.emplace_back(std::move(recast), given);
  }
}

std::vector<Implied> implied_among(const Convention& convention, const std::vector<StoredTensor>& logical,
                                   Account& account) {
  if (convention["implied"].is_null()) return {};
  std::map<std::string, Shape> shapes;
  for (const StoredTensor& tensor : logical) shapes[tensor.name] = tensor.shape;
  std::vector<Implied> implied = implied_by(convention, shapes);
  std::erase_if(implied, [&](const Implied& one) { return shapes.contains(one.name); });
  for (const Implied& one : implied)
    account.change(one.name, fmt::format("made anew: it only counts up, so `{}` omits it", convention.name()));
  return implied;
}

}  // namespace

void Recovery::apply(StateDict& state) const {
  std::map<std::string, std::size_t> numbers;
  for (std::size_t t = 0; t < state.tensors.size() && !recast.empty(); ++t) numbers[state.tensors[t].name] = t;
  for (const auto& [one, given] : recast) {
    if (!numbers.contains(one.name))
      throw Error(fmt::format("cannot rename {}, which is computed from another tensor", one.name),
                  {.works = "merge first, and rename in a second job"});
    state.tensors[numbers[one.name]] = one.recovered(state.tensors[numbers[one.name]], given);
  }
  for (const Implied& one : implied) state.tensors.push_back(one.tensor());
}

void place_ranks(const Convention& convention, Checkpoint& checkpoint) {
  if (!checkpoint.provenance || checkpoint.provenance->unplaced.value_or(Mesh()).size("tp") == 1) return;
  for (StoredTensor& tensor : checkpoint.tensors) {
    if (const auto match = convention.match(tensor.name)) place(convention, *match, checkpoint, tensor);
  }
}

Viewed apply_views(const Convention& convention, const Data& given, Checkpoint& checkpoint, TrainingState& state) {
  Checkpoint only_files;
  only_files.folder = checkpoint.folder;
  only_files.files = checkpoint.files;
  const auto files = std::make_shared<const OpenCheckpoint>(std::move(only_files));
  const Convention reader = untied_if_both_are_stored(convention, checkpoint);

  std::vector<StoredTensor> tensors;
  tensors.reserve(checkpoint.tensors.size());
  std::unordered_map<std::string, std::size_t> numbers(checkpoint.tensors.size());
  std::map<std::string, std::pair<Shape, std::vector<View>>> by_parameter;
  const std::vector<NamePattern> blocks = NamePattern::all_in(reader["blocks"]);
  std::map<std::string, double> addends;
  Viewed viewed;
  for (StoredTensor& taken : checkpoint.tensors) {
    // Its pieces are freed as the logical tensors get theirs.
    const StoredTensor stored = std::move(taken);
    if (reader.ignores(stored.name)) {
      checkpoint.account.leave_out(stored.name, "a buffer that the model computes from its config");
      continue;
    }
    const auto match = reader.match(stored.name);
    if (!match) {
      viewed.unknown.push_back(stored.name);
      object_if_in_block(reader, blocks, stored.name, checkpoint.account);
      add_view(unchanged(stored), stored.name, stored, tensors, numbers);
    } else if (match->mapping->entry.has("constant")) {
      account_for_constant(reader, stored.name, is_as_configured(reader, *match, files, stored), checkpoint.account);
    } else {
      const Recasting recasting = recasting_of(reader, *match);
      const StoredTensor plain = unfinished(recasting, reader.facts().mesh.size("tp"), files, stored);
      std::vector<View> views = reader.views(*match, plain.shape);
      for (const View& view : views) add_view(view, view.name, plain, tensors, numbers);
      note_recasting(reader, *match, recasting, views, given[stored.name], viewed.recovery, checkpoint.account);
      note_padding(reader, *match, views, viewed);
      if (const Data plus = reader.compute(match->mapping->entry["plus"]); !plus.is_null()) {
        for (const View& view : views) addends[view.name] = plus.as_real();
      }
      if (!state.items.empty()) by_parameter[stored.name] = {stored.shape, std::move(views)};
    }
  }
  const DType usual = parse_dtype(reader.facts().dtype).value_or(DType::f32);
  for (const auto& [name, plus] : addends) shift_stored(files, plus, usual, tensors[numbers[name]], checkpoint.account);
  if (given.flag("implied", true)) viewed.recovery.implied = implied_among(reader, tensors, checkpoint.account);
  checkpoint.tensors = std::move(tensors);
  for (const auto& [copy, original] : add_copies(reader, checkpoint)) {
    if (viewed.padded.contains(original)) viewed.padded[copy] = viewed.padded[original];
  }
  view_items(by_parameter, state);
  return viewed;
}

}  // namespace shardwright
