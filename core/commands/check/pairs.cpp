#include "commands/check/pairs.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "commands/check/repacking.hpp"
#include "job/arranging.hpp"
#include "job/storing.hpp"
#include "model/cast.hpp"
#include "model/reading.hpp"

namespace shardwright {
namespace {

/// One checkpoint's tensors, with every row that it stores.
class Side {
 public:
  Side(const Context& context, const Input& input) : context_(context), input_(input) {
    for (const StateDict::Tensor& tensor : input.opened().tensors) {
      if (!tensor.is_training_state) add(tensor);
    }
  }

  /// Takes the model as the job asks for it, dequantised, folded or mutated, but not yet rounded.
  void change() { take(stored_tensors(input_.uncut({}, context_.settings.has("mutator"), Joining::fold)), false); }

  /// Takes the model as `merge` writes it.
  void fold() { take(stored_tensors(input_.whole()), false); }

  /// Takes other tensors for its own. Any may be rounded if `may_round`, and else those that a step has changed.
  void take(std::vector<StateDict::Tensor> tensors, bool may_round) {
    const std::map<std::string, std::size_t> before = std::exchange(numbers_, {});
    const std::vector<StateDict::Tensor> stored = std::exchange(tensors_, {});
    for (StateDict::Tensor& tensor : tensors) {
      const auto old = before.find(tensor.name);
      if (may_round || old == before.end() || stored[old->second].source != tensor.source) changed_.insert(tensor.name);
      add(std::move(tensor));
    }
  }

  void add_own_adapter() {
    if (!input_.holds_adapter()) return;
    for (const StateDict::Tensor& tensor : input_.adapter()->state().tensors) add(tensor);
  }

  /// Returns whether there is any.
  bool find_training_state(Findings& findings) {
    for (const StateDict::Tensor& tensor : input_.state().tensors) {
      if (!tensor.is_training_state) continue;
      if (!tensor.source) {
        findings.problems.push_back(fmt::format("cannot read the training state {}: {}; --weights-only leaves it out",
                                                tensor.name, tensor.entry->problem));
        training_.clear();
        break;
      }
      training_.push_back(tensor);
    }
    return !training_.empty();
  }

  void add_training_state() {
    for (const StateDict::Tensor& tensor : training_) add(tensor);
  }

  /// Takes the other's names and stacks, as far as they hold the same logical tensors.
  void arrange_like(const Side& other) {
    if (input_.is_adapter() || other.input_.is_adapter()) return;
    StateDict state{tensors_, input_.state().config, {}, {}, {}};
    origins_ = shardwright::arrange_like(context_, state, {other.tensors_, other.input_.state().config, {}, {}, {}});
    if (origins_.empty()) return;
    numbers_.clear();
    tensors_.clear();
    for (StateDict::Tensor& tensor : state.tensors) add(std::move(tensor));
  }

  /// What a tensor was called before that, or the one that it was made of.
  const std::string& own_name(const std::string& name) const {
    const auto found = origins_.find(name);
    return found == origins_.end() ? name : found->second;
  }

  const std::vector<StateDict::Tensor>& tensors() const { return tensors_; }
  const Input& input() const { return input_; }
  const std::string& label() const { return input_.label(); }
  bool stores(const std::string& name) const { return numbers_.contains(name); }
  bool is_changed(const std::string& name) const { return changed_.contains(name); }

  /// One side may store a tied tensor under both its names and the other under one.
  const StateDict::Tensor* find(const std::string& name, Side& other) {
    if (stores(name)) return &tensors_[numbers_[name]];
    if (const auto tied = model().root->find_as<Parameter>(name); tied && once_called(tied->name) != nullptr)
      return once_called(tied->name);
    const Data& config = input_.state().config;
    if (!other.vocabulary().tensors.contains(name)) return nullptr;
    if (name.ends_with("bias")) return only_token_bias();
    return !config.is_null() && is_tied(context_.registry, config) ? once_called(vocabulary().table) : nullptr;
  }

  /// The row from which a tensor has only what its format pads with; else its length.
  std::int64_t end_of_tokens(const StateDict::Tensor& tensor) const {
    return input_.translation().padded.contains(tensor.name) ? context_.ask<Auditor>().end_of_tokens(input_, tensor)
                                                             : tensor.shape.front();
  }

  bool is_leftover(const std::string& name) { return ends_like_any(model().leftovers, name); }

  const Vocabulary& vocabulary() {
    if (!vocabulary_) vocabulary_ = input_.vocabulary(input_.opened());
    return *vocabulary_;
  }

 private:
  void add(StateDict::Tensor tensor) {
    numbers_[tensor.name] = tensors_.size();
    tensors_.push_back(std::move(tensor));
  }

  const StateDict::Tensor* once_called(const std::string& name) const {
    const auto moved = std::ranges::find(origins_, name, &decltype(origins_)::value_type::second);
    const auto found = numbers_.find(moved == origins_.end() ? name : moved->first);
    return found == numbers_.end() ? nullptr : &tensors_[found->second];
  }

  /// A head may have its bias under two names in memory.
  const StateDict::Tensor* only_token_bias() {
    std::vector<std::string> biases;
    for (const auto& entry : vocabulary().tensors) {
      if (entry.first.ends_with("bias")) biases.push_back(entry.first);
    }
    return biases.size() == 1 ? once_called(biases.front()) : nullptr;
  }

  const Model& model() {
    try {
      if (!model_.root) model_ = input_.model(input_.family(), {});
    } catch (const Error&) {
      model_.root = std::make_shared<Module>();  // What does not fit its family has no ties to go by.
    }
    return model_;
  }

  const Context& context_;
  const Input& input_;
  std::vector<StateDict::Tensor> tensors_;
  std::vector<StateDict::Tensor> training_;
  std::map<std::string, std::size_t> numbers_;
  std::set<std::string> changed_;
  std::map<std::string, std::string> origins_;
  Model model_;
  std::optional<Vocabulary> vocabulary_;
};

/// Two runs that each hold a base and an adapter of one config are compared as they are. Else a run is folded.
void take_models(const Context& context, Side& ours, Side& theirs) {
  const Data& settings = context.settings;
  const Input& a = ours.input();
  const Input& b = theirs.input();
  if (a.is_live() != b.is_live()) (a.is_live() ? a : b).require_parted();
  const auto config_in = [&](const Input& run) { return context.ask<AdapterFormat>().read(*run.adapter()).config; };
  if (a.holds_adapter() && b.holds_adapter() && config_in(a) == config_in(b)) {
    for (Side* side : {&ours, &theirs}) side->add_own_adapter();
    return;
  }
  if (a.holds_adapter()) ours.fold();
  if (settings.has("adapter") || b.holds_adapter() || settings.has("mutator") || settings["output"].flag("dequantise"))
    theirs.change();
}

/// Shortens a tensor by its padding, and by the rows that the user asked to go without.
void excuse_rows(const Data& trimmed, Side& side, StateDict::Tensor& tensor, Findings& findings) {
  if (tensor.shape.empty() || tensor.is_training_state) return;
  const auto keep = [&](std::size_t dim, std::int64_t rows, const char* why) {
    if (rows >= tensor.shape[dim]) return;
    findings.accepted.push_back(
        {fmt::format("{}[{}:{}] of {}", tensor.name, rows, tensor.shape[dim], side.label()), why});
    tensor.shape[dim] = rows;
  };
  if (!trimmed.is_null() && side.vocabulary().tensors.contains(tensor.name))
    return keep(side.vocabulary().tensors.at(tensor.name), trimmed.as_int(), "past --trim-vocab");
  keep(0, side.end_of_tokens(tensor), "padding that the format added");
}

}  // namespace

bool Pair::is_comparable() const {
  return theirs && theirs->shape == ours.shape &&
         (theirs->dtype == ours.dtype || (is_convertible(theirs->dtype) && is_convertible(ours.dtype)));
}

bool Pair::is_judged_by_groups() const {
  return quantised && is_comparable() && ours.shape.size() > 1 && count(ours.shape) > 0;
}

std::vector<Pair> pair_tensors(const Context& context, const Input& ours, const Input* theirs, Findings& findings) {
  const Data& settings = context.settings;
  const bool with_state = !settings.flag("weights_only");
  Side a(context, ours);
  const bool has_state = with_state && a.find_training_state(findings);
  std::vector<Pair> pairs;
  if (theirs == nullptr) {
    a.add_own_adapter();
    a.add_training_state();
    for (const StateDict::Tensor& tensor : a.tensors()) pairs.push_back({tensor});
    return pairs;
  }
  Side b(context, *theirs);
  Repacking repacking = theirs->is_repacked() ? repacking_of(context, ours, *theirs, findings) : Repacking();
  if (theirs->is_repacked()) {
    a.take(std::move(repacking.ours.tensors), false);
    b.take(std::move(repacking.theirs.tensors), settings.has("like"));
  } else {
    take_models(context, a, b);
  }
  if (has_state != (with_state && b.find_training_state(findings))) {
    context.work.note("only one of the two has training state, so only the models are compared");
  } else {
    for (Side* side : {&a, &b}) side->add_training_state();
  }

  b.arrange_like(a);

  const Data& cast = settings["output"]["dtype"];
  const std::set<std::string> precise = cast.is_null() ? std::set<std::string>() : theirs->precise_tensors();
  const auto add = [&](const StateDict::Tensor& mine, const StateDict::Tensor& other) {
    Pair& pair = pairs.emplace_back(Pair{mine, other});
    const std::string& name = pair.theirs->name = b.own_name(other.name);
    excuse_rows(settings["trim_vocab"], a, pair.ours, findings);
    excuse_rows(settings["trim_vocab"], b, *pair.theirs, findings);
    // Rows that one side has as padding, the other may have kept.
    if (!mine.shape.empty() && !other.shape.empty() && !settings.has("trim_vocab")) {
      const std::int64_t rows = std::max(pair.ours.shape.front(), pair.theirs->shape.front());
      if (rows <= std::min(mine.shape.front(), other.shape.front()))
        pair.ours.shape.front() = pair.theirs->shape.front() = rows;
    }
    pair.keeps_precision = precise.contains(name);
    if (const auto packed = repacking.quantised.find(mine.name); packed != repacking.quantised.end()) {
      pair.quantised = packed->second;
      if (repacking.dtype != other.dtype) pair.rounded_to = repacking.dtype;
      return;
    }
    const DType rounding = cast.is_null() ? mine.dtype : float_dtype_from(cast);
    if (!pair.keeps_precision && rounding != other.dtype && is_convertible(other.dtype) && is_convertible(mine.dtype) &&
        !mine.is_training_state && (!cast.is_null() || b.is_changed(name)))
      pair.rounded_to = rounding;
  };
  for (const StateDict::Tensor& mine : a.tensors()) {
    if (const StateDict::Tensor* other = b.find(mine.name, a)) {
      add(mine, *other);
    } else {
      pairs.push_back({mine});
      findings.problems.push_back(fmt::format("{}: it is missing from {}", mine.name, b.label()));
    }
  }
  for (const StateDict::Tensor& other : b.tensors()) {
    if (a.stores(other.name)) continue;
    if (const StateDict::Tensor* mine = a.find(other.name, b)) {
      add(*mine, other);
      pairs.back().ours.name = other.name;
    } else if (ours.translation().renames && b.is_leftover(other.name)) {
      findings.accepted.push_back({other.name, "the model computes it, and this format has no place for it"});
    } else {
      findings.problems.push_back(fmt::format("{}: it is missing from {}", other.name, a.label()));
    }
  }
  for (const Account::Entry& entry : theirs->opened().account.left_out) findings.accepted.push_back(entry);
  return pairs;
}

}  // namespace shardwright
