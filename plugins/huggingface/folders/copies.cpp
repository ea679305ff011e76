#include "copies.hpp"

#include <atomic>
#include <numeric>
#include <shardwright/files.hpp>
#include <shardwright/storage.hpp>
#include <shardwright/text.hpp>

#include "file_names.hpp"
#include "run_names.hpp"

namespace shardwright::huggingface {
namespace fs = std::filesystem;
namespace {

/// Every command looks at the folder, so a larger file is carried without being compared.
constexpr std::int64_t max_compared_bytes = 256 << 20;

bool is_optimizers(const StoredTensor& tensor) {
  return name_fits(tensor.name,
                   {"optimizer*", "optim[._]*", "*.optimizer.*", "*exp_avg*", "*momentum_buffer", "param_groups.*"});
}

bool is_of_training(const Checkpoint& checkpoint, const StoredTensor& tensor) {
  const auto entry = checkpoint.entries.find(tensor.name);
  return (entry != checkpoint.entries.end() && entry->second.is_opaque) || is_optimizers(tensor) ||
         name_fits(tensor.name, {"*rng_state*", "state.*.step", "step", "epoch"});
}

/// Older versions of transformers stored what is now computed.
bool is_computed_buffer(const StoredTensor& tensor) {
  return name_fits(tensor.name, {"*position_ids", "*inv_freq", "*.masked_bias", "*num_batches_tracked"}) ||
         (tensor.name.ends_with(".bias") && tensor.shape.size() == 4);
}

/// The name, and what is left of it after each dot.
std::vector<std::string_view> tails_of(std::string_view name) {
  std::vector<std::string_view> tails{name};
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1))
    tails.push_back(name.substr(dot + 1));
  return tails;
}

/// Where a tensor's bytes start.
struct Start {
  Location file;
  std::int64_t offset_bytes;
};

/// Nothing unless it lies in one place as it is.
std::optional<Start> start_of(const Checkpoint& checkpoint, const StoredTensor& tensor) {
  if (tensor.pieces.size() != 1) return std::nullopt;
  const Piece& piece = tensor.pieces.front();
  if (!piece.strides.empty() || !piece.literal.empty() || piece.region != whole(tensor.shape)) return std::nullopt;
  return Start{checkpoint.folder / checkpoint.files[piece.file].name, piece.offset_bytes};
}

/// Bytes of a tensor that two files hold.
struct Twins {
  Start ours;
  Start theirs;
  Range bytes;
};

/// A storage may name a file's contents, which spares fetching them.
bool are_known_equal(const Start& a, const Start& b) {
  if (a.file.is_local() || a.offset_bytes != b.offset_bytes) return false;
  const std::string contents = identity_of(a.file).contents;
  return !contents.empty() && contents == identity_of(b.file).contents;
}

bool are_equal(const std::vector<Twins>& all) {
  std::atomic<bool> differ = false;
  side_by_side(all.empty() ? Location() : all.front().ours.file, all.size(),
               [&](std::size_t t, const AwaitTurn& /*await_turn*/) {
                 const auto read = [&bytes = all[t].bytes](const Start& start) {
                   return read_bytes(start.file, start.offset_bytes + bytes.begin, bytes.size());
                 };
                 if (!differ && read(all[t].ours) != read(all[t].theirs)) differ = true;
               });
  return !differ;
}

}  // namespace

bool holds_no_model(const Checkpoint& checkpoint) {
  return std::ranges::all_of(checkpoint.tensors,
                             [&](const StoredTensor& tensor) { return is_of_training(checkpoint, tensor); });
}

Copies::Copies(const Checkpoint& model, const HeaderReader& read) : model_(model), read_(read) {
  if (model.files.empty()) return;
  const std::string first = fs::path(model.files.front().name).filename();
  if (!is_rank_file(first) && !model.files.front().rank) own_ = weights_name(first);
}

Copies::Kind Copies::judge(const Location& path, const WeightsName& name) {
  if (model_.files.empty()) return Kind::distinct;
  // These have other names for the same tensors, or cannot be looked into.
  const bool is_mistrals = name.stem.starts_with("consolidated") && !(own_ && own_->stem.starts_with("consolidated"));
  const bool is_adapter = own_ && own_->role() == WeightsName::Role::adapter;
  if (!is_adapter && name.is_export()) return Kind::copy;
  const std::optional<Checkpoint> other = read_(path);
  if (!is_adapter && is_mistrals)
    return !other || has_same_sizes(*other, name.shards > 0) ? Kind::copy : Kind::distinct;
  if (is_named_as_copy(name)) return judge_named_copy(other, name);
  if (!other) {
    const bool is_in_series = step_in(path) && series_of(path) == series_of(model_.files.front().name);
    return is_in_series ? Kind::other_step : Kind::distinct;
  }
  // What holds no tensors at all may be anything, such as a list of labels.
  if (holds_no_model(*other))
    return std::ranges::any_of(other->tensors, is_optimizers) ? Kind::trainer_state : Kind::distinct;
  if (overlap_with(*other).adds) return Kind::distinct;
  if (step_in(path) || (finality_of(path) > 0 && finality_of(model_.files.front().name) > 0)) return Kind::other_step;
  return has_same_bytes(*other) ? Kind::copy : Kind::distinct;
}

bool Copies::is_named_as_copy(const WeightsName& name) const {
  using Role = WeightsName::Role;
  if (own_ && own_->stem == name.stem && own_->role() == name.role()) return true;
  if (own_ && own_->role() == Role::adapter) return name.role() == Role::adapter;
  if (own_ || name.role() != Role::adapter) return name.role() == Role::model;
  // A trainer's save of a PEFT model holds the adapter too.
  return std::ranges::any_of(model_.tensors,
                             [](const StoredTensor& tensor) { return name_fits(tensor.name, {"*.lora_*"}); });
}

Copies::Kind Copies::judge_named_copy(const std::optional<Checkpoint>& other, const WeightsName& name) {
  const bool has_other_names = model_.provenance && !model_.provenance->naming.empty();
  if (!other || has_other_names || (!own_ && name.role() == WeightsName::Role::adapter)) return Kind::copy;
  const Overlap overlap = overlap_with(*other);
  if (!overlap.adds) return Kind::copy;
  if (!overlap.shares) return Kind::distinct;
  // A trainer's wrappers change some of the names.
  return own_ ? Kind::mixed : Kind::copy;
}

Copies::Overlap Copies::overlap_with(const Checkpoint& other) {
  if (tensors_.empty()) {
    for (const StoredTensor& tensor : model_.tensors) {
      tensors_.emplace(tensor.name, &tensor);
      for (const std::string_view tail : tails_of(tensor.name)) {
        if (contains(tail, '.')) tails_.insert(tail);
      }
      if (name_fits(tensor.name, {"*embed*", "*wte*", "*shared*", "*lm_head*"})) embeddings_.insert(tensor.shape);
    }
  }
  // torch.save stores a tied tensor under each of its names, and safetensors under one.
  std::set<std::pair<std::size_t, std::int64_t>> known_places;
  std::vector<const StoredTensor*> unknown;
  bool is_resized = false;
  for (const StoredTensor& tensor : other.tensors) {
    if (is_of_training(other, tensor) || tensor.pieces.empty()) continue;
    // Of a trainer's tensors, the shapes may be a rank's.
    const auto namesake = own_ ? tensors_.find(tensor.name) : tensors_.end();
    is_resized = is_resized || (namesake != tensors_.end() && namesake->second->shape != tensor.shape);
    if (knows(tensor.name)) {
      known_places.emplace(tensor.pieces.front().file, tensor.pieces.front().offset_bytes);
    } else if (!is_computed_buffer(tensor)) {
      unknown.push_back(&tensor);
    }
  }
  const auto is_tied = [&](const StoredTensor* tensor) {
    return known_places.contains({tensor->pieces.front().file, tensor->pieces.front().offset_bytes}) ||
           (name_fits(tensor->name, {"lm_head.weight"}) && embeddings_.contains(tensor->shape));
  };
  return {.shares = !known_places.empty(), .adds = is_resized || !std::ranges::all_of(unknown, is_tied)};
}

/// Under other names, and perhaps fused otherwise, only the numbers of elements can show a copy.
bool Copies::has_same_sizes(const Checkpoint& other, bool is_shard) const {
  const auto sizes_in = [](const Checkpoint& checkpoint) {
    std::multiset<std::int64_t> sizes;
    for (const StoredTensor& tensor : checkpoint.tensors) {
      if (!is_of_training(checkpoint, tensor) && !is_computed_buffer(tensor) && !name_fits(tensor.name, {"*scale*"}))
        sizes.insert(count(tensor.shape));
    }
    return sizes;
  };
  const std::multiset<std::int64_t> ours = sizes_in(model_);
  const std::multiset<std::int64_t> theirs = sizes_in(other);
  const double our_total = std::accumulate(ours.begin(), ours.end(), 0.0);
  const double their_total = std::accumulate(theirs.begin(), theirs.end(), 0.0);
  const auto is_ours = [&](std::int64_t size) { return ours.contains(size); };
  if (std::ranges::none_of(theirs, is_ours) || (!is_shard && 2 * their_total < our_total)) return false;
  return their_total <= our_total || std::ranges::all_of(theirs, is_ours);
}

/// Either side may have a prefix that the other lacks.
bool Copies::knows(std::string_view name) const {
  return tails_.contains(name) ||
         std::ranges::any_of(tails_of(name), [&](std::string_view tail) { return tensors_.contains(tail); });
}

bool Copies::has_same_bytes(const Checkpoint& other) const {
  if (other.files.front().size_bytes > max_compared_bytes) return false;
  // Other values nearly always show in each tensor's first bytes, and then no more is read.
  constexpr std::int64_t sample_bytes = 256;
  constexpr std::int64_t step_bytes = 1 << 20;
  std::vector<Twins> samples;
  std::vector<Twins> rest;
  for (const StoredTensor& tensor : other.tensors) {
    const auto own = tensors_.find(tensor.name);
    if (own == tensors_.end() || own->second->dtype != tensor.dtype || own->second->shape != tensor.shape) return false;
    const std::optional<Start> ours = start_of(model_, *own->second);
    const std::optional<Start> theirs = start_of(other, tensor);
    if (!ours || !theirs) return false;
    if (are_known_equal(*ours, *theirs)) continue;
    const std::int64_t size = bytes_of(tensor.dtype, count(tensor.shape));
    samples.push_back({*ours, *theirs, {0, std::min(size, sample_bytes)}});
    for (std::int64_t at = sample_bytes; at < size; at += step_bytes)
      rest.push_back({*ours, *theirs, {at, std::min(size, at + step_bytes)}});
  }
  return are_equal(samples) && are_equal(rest);
}

}  // namespace shardwright::huggingface
