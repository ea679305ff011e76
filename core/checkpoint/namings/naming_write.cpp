#include "checkpoint/namings/naming_write.hpp"

#include <fmt/format.h>

#include <numeric>
#include <optional>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/training_state.hpp>

#include "checkpoint/namings/amendments.hpp"
#include "checkpoint/namings/companions.hpp"
#include "checkpoint/namings/naming_demands.hpp"
#include "checkpoint/namings/numbers.hpp"
#include "checkpoint/namings/recasting.hpp"
#include "checkpoint/namings/shift.hpp"
#include "checkpoint/tensors.hpp"
#include "model/encoder.hpp"
#include "model/functions.hpp"
#include "plan/feasibility.hpp"

namespace shardwright {
namespace {

using Match = Convention::Match;

constexpr std::int64_t max_tp_listed = 256;

std::int64_t padded_rows(const Convention& convention, const Convention::Mapping& mapping, std::int64_t rows) {
  const Data multiple = convention.compute(mapping.entry["padded"]);
  return multiple.is_null() ? rows : ceil_divide(rows, multiple.as_count()) * multiple.as_count();
}

StateDict::Tensor constant_tensor(const Convention& convention, const Match& match) {
  const auto [shape, values] = convention.constant(*match.mapping);
  StateDict::Tensor tensor =
      computed_tensor(match.name, recasting_of(convention, match).dtype.value_or(DType::f32), shape,
                      [size = count(shape), values = Numbers(values.begin(), values.end())] {
                        return values.size() == 1 ? Numbers(static_cast<std::size_t>(size), values.front()) : values;
                      });
  tensor.source = as_constant(tensor.source);
  return tensor;
}

/// Stores one set of tensors: the model's, or one kind of moment under its parameters' names.
class Storer {
 public:
  Storer(const Convention& convention, const StoringOptions& options, const StateDict& logical)
      : convention_(convention),
        options_(options),
        logical_(logical),
        unwritten_(NamePattern::all_in(convention.compute(convention["unwritten"]))) {}

  /// Returns false if no mapping describes it.
  bool add(const std::string& name, std::size_t tensor) {
    bool is_known = false;
    for (const Convention::Mapping& mapping : convention_.mappings()) {
      for (const auto& part : mapping.holds) {
        for (const NamePattern& pattern : part) {
          const auto captures = pattern.match(name);
          const auto match = captures ? spelled(mapping, *captures) : std::nullopt;
          if (!match) continue;
          require_no_twin(pattern, *captures);
          is_known = is_known || !mapping.entry.has("constant");
          tensors_.emplace(part.front().fill(*captures), tensor);
          grow(*match, tensor);
          break;
        }
      }
    }
    return is_known;
  }

  struct Stored {
    Match match;
    /// How far each stacked hole counts.
    Shape stack;
    /// A logical tensor in it.
    std::size_t sample;
  };

  const std::vector<Stored>& stored() const { return stored_; }

  StateDict::Tensor build(const Stored& stored) const {
    const Convention::Mapping& mapping = *stored.match.mapping;
    if (mapping.entry.has("constant")) return constant_tensor(convention_, stored.match);
    require_acceptable(convention_, stored.match);
    require_whole_stack(stored);
    const Recasting recasting = recasting_of(convention_, stored.match);
    const DType dtype = logical_.tensors[stored.sample].dtype;
    StateDict::Tensor tensor{stored.match.name, recasting.dtype.value_or(dtype), stored.stack};
    if (mapping.entry.flag("stacked")) tensor.shape.push_back(std::ssize(mapping.holds));
    for (const std::int64_t size : unstacked_shape(stored, recasting)) tensor.shape.push_back(size);
    const auto source = std::make_shared<ViewedSource>(tensor.dtype);
    std::vector<View> views = convention_.views(stored.match, tensor.shape);
    if (recasting.is_shared) keep_last_of_each_place(stored, recasting, views);
    for (View& view : views) {
      const StateDict::Tensor& given = logical_.tensors[find(view.name, stored)];
      const StateDict::Tensor part = Recast(convention_, stored.match, recasting, view.name).stored(given);
      if (given.dtype != dtype || part.shape != view.logical_shape()) {
        throw Error(fmt::format("cannot put {} into {}", given.name, tensor.name),
                    {.cause = fmt::format("it is {} {}, and its place there is {} {}", name_of(given.dtype),
                                          bracketed(given.shape), name_of(dtype), bracketed(view.logical_shape())),
                     .works = given.dtype == dtype ? "the config that belongs to these weights" : "--dtype"});
      }
      source->add(std::move(view), part.source);
    }
    tensor.source = source;
    finish_stored(recasting, convention_.facts().mesh.size("tp"), tensor);
    return tensor;
  }

 private:
  /// Numbers are places, so `experts.07` and `experts.7` would share one, and either be lost.
  void require_no_twin(const NamePattern& pattern, const Captures& captures) const {
    const auto is_padded = [](const auto& capture) {
      return capture.second.size() > 1 && capture.second.front() == '0' && is_digits(capture.second);
    };
    if (std::ranges::none_of(captures, is_padded)) return;
    Captures plain = captures;
    for (auto& capture : plain) {
      while (is_padded(capture)) capture.second.erase(0, 1);
    }
    if (logical_.find(pattern.fill(plain)) == nullptr) return;
    const std::string name = pattern.fill(captures);
    throw Error(fmt::format("the naming `{}` has no place for {}", convention_.name(), name),
                {.cause = fmt::format("{} has the same numbers", pattern.fill(plain)), .works = "--drop " + name});
  }

  /// A loader would take a shorter one for the start of its own.
  void require_whole_stack(const Stored& stored) const {
    for (std::size_t d = 0; d < stored.stack.size(); ++d) {
      const std::string& hole = stored.match.stacked[d];
      const Data count = convention_.compute(convention_["counts"][hole]);
      if (count.is_null() || count.as_count(0) == stored.stack[d]) continue;
      throw Error(
          fmt::format("the model has too little for {}", stored.match.name),
          {.cause = fmt::format("it has {}, and the config counts {}", plural(stored.stack[d], hole), count.as_int())});
    }
  }

  /// Of parts that share a place, loaders keep the last by name. The others must follow from that one.
  void keep_last_of_each_place(const Stored& stored, const Recasting& recasting, std::vector<View>& views) const {
    std::map<Shape, View> last;
    for (const View& view : views) {
      if (View& kept = last[view.place]; kept.name < view.name) kept = view;
    }
    for (const View& view : views) {
      const std::string& name = last[view.place].name;
      const StateDict::Tensor& own = logical_.tensors[find(view.name, stored)];
      const StateDict::Tensor held =
          Recast(convention_, stored.match, recasting, name).stored(logical_.tensors[find(name, stored)]);
      if (numbers_in(Recast(convention_, stored.match, recasting, view.name).recovered(held, {})) == numbers_in(own))
        continue;
      throw Error(fmt::format("cannot put {} into {}", own.name, stored.match.name),
                  {.cause = fmt::format("that keeps only {}, from which its values do not follow", name),
                   .works = "--dequantise, or another format"});
    }
    std::erase_if(views, [&](const View& view) { return view.name != last[view.place].name; });
  }

  std::optional<Match> spelled(const Convention::Mapping& mapping, const Captures& captures) const {
    if (!mapping.stored_captures(captures) || !convention_.holds(mapping.entry["when"])) return std::nullopt;
    if (options_.spellings.empty()) {
      if (!is_written(convention_, mapping, captures)) return std::nullopt;
      // A model with unlike layers cannot stack them, and takes the first name that numbers them.
      const std::vector<std::string> numbered = convention_.compute(convention_["numbered"]).as_texts();
      for (const NamePattern& pattern : mapping.stored) {
        Match match = Convention::match_of(mapping, pattern, captures);
        const auto fits = [&](const NamePattern& one) { return one.match(match.name).has_value(); };
        if (std::ranges::find_first_of(match.stacked, numbered) == match.stacked.end() &&
            std::ranges::none_of(unwritten_, fits))
          return match;
      }
    }
    for (const NamePattern& pattern : mapping.stored) {
      if (Match match = Convention::match_of(mapping, pattern, captures); options_.spellings.contains(match.name))
        return match;
    }
    return std::nullopt;
  }

  /// Of two mappings that give one stored name, the earlier wins.
  void grow(const Match& match, std::size_t tensor) {
    const auto [number, is_new] = numbers_.emplace(match.name, stored_.size());
    if (is_new) stored_.push_back({match, Shape(match.stacked.size()), tensor});
    Stored& stored = stored_[number->second];
    if (match.mapping < stored.match.mapping) stored = {match, Shape(match.stacked.size()), tensor};
    const Captures own = match.mapping->stored_captures(match.captures).value();
    for (std::size_t d = 0; d < stored.stack.size() && match.mapping == stored.match.mapping; ++d)
      stored.stack[d] = std::max<std::int64_t>(stored.stack[d], std::stoll(own.at(match.stacked[d])) + 1);
  }

  std::size_t find(const std::string& name, const Stored& stored) const {
    if (tensors_.contains(name)) return tensors_.at(name);
    throw Error(fmt::format("the tensor {} is missing", name),
                {.cause = fmt::format("the naming `{}` stores it in {}", convention_.name(), stored.match.name)});
  }

  Shape unstacked_shape(const Stored& stored, const Recasting& recasting) const {
    const Convention::Mapping& mapping = *stored.match.mapping;
    const bool is_transposed = mapping.entry.has("transposed") && convention_.holds(mapping.entry["transposed"]);
    Shape shape;
    std::set<std::string> seen;
    for (const auto& part : mapping.holds) {
      const std::string name = part.front().fill(stored.match.captures);
      Shape own = Recast(convention_, stored.match, recasting, name).stored(logical_.tensors[find(name, stored)]).shape;
      if (own.empty()) throw Error(fmt::format("{} is a scalar, and {} needs rows", name, stored.match.name));
      if (is_transposed) std::ranges::reverse(own);
      if (!seen.insert(name).second) continue;
      if (shape.empty()) {
        shape = own;
      } else if (!mapping.entry.flag("stacked") && !recasting.is_shared) {
        shape.front() = checked_add(shape.front(), own.front());
      }
    }
    if (mapping.entry.has("within")) {
      const Shape rows = convention_.part_rows(stored.match, shape.front());
      shape.front() = std::accumulate(rows.begin(), rows.end(), std::int64_t{0}, checked_add);
    }
    shape.front() = padded_rows(convention_, mapping, shape.front());
    return shape;
  }

  const Convention& convention_;
  const StoringOptions& options_;
  const StateDict& logical_;
  std::vector<NamePattern> unwritten_;
  /// By the first of the ways to name each.
  std::map<std::string, std::size_t> tensors_;
  std::vector<Stored> stored_;
  std::map<std::string, std::size_t> numbers_;
};

void store_training_state(const Convention& convention, const StoringOptions& options, const StateDict& logical,
                          StateDict& stored) {
  std::map<std::string, Shape> shapes;
  for (const StateDict::Tensor& tensor : logical.tensors) shapes[tensor.name] = tensor.shape;
  std::map<std::pair<std::string, std::string>, Storer> kinds;
  for (std::size_t t = 0; t < logical.tensors.size(); ++t) {
    const StateDict::Tensor& tensor = logical.tensors[t];
    if (!tensor.is_training_state) continue;
    const bool follows = tensor.owner && shapes.contains(tensor.owner->parameter) &&
                         kinds.try_emplace({tensor.owner->before, tensor.owner->after}, convention, options, logical)
                             .first->second.add(tensor.owner->parameter, t);
    if (!follows) stored.tensors.push_back(tensor);
  }
  for (const auto& kind : kinds) {
    for (const Storer::Stored& one : kind.second.stored()) {
      if (one.match.mapping->entry.has("constant")) continue;
      const StateDict::Tensor& sample = logical.tensors[one.sample];
      const StateKey& key = *sample.owner;
      const bool has_its_shape = sample.shape == shapes[key.parameter] && !sample.entry->is_opaque;
      StateDict::Tensor& tensor = stored.tensors.emplace_back(has_its_shape ? kind.second.build(one) : sample);
      tensor.name = key.with(one.match.name);
      tensor.entry = moved_entry(*sample.entry, key, one.match.name);
      tensor.is_training_state = true;
      tensor.owner = {key.before, one.match.name, key.after};
    }
  }
}

/// Trainers and engines give every rank the same.
void require_even(const Convention& convention, const std::vector<PlannedTensor>& tensors) {
  std::string cause;
  for (auto one = tensors.begin(); cause.empty() && one != tensors.end(); ++one)
    cause = unevenness(*one, "tp", convention.facts().mesh);
  if (cause.empty()) return;
  std::vector<std::optional<Match>> matches;
  matches.reserve(tensors.size());
  for (const PlannedTensor& tensor : tensors) matches.push_back(convention.match(tensor.name));
  Facts facts = convention.facts();
  const auto works = [&](std::int64_t tp) {
    facts.mesh = Mesh({{"tp", tp}});
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      PlannedTensor tensor = tensors[t];
      // Another tp pads to another size.
      if (const auto& match = matches[t]; match && match->mapping->entry.has("padded")) {
        std::int64_t& rows = tensor.shape[match->row_dim()];
        rows = padded_rows(convention.with(facts), *match->mapping, convention.part_rows(*match, rows).front());
      }
      if (!unevenness(tensor, "tp", facts.mesh).empty()) return false;
    }
    return true;
  };
  std::vector<std::string> sizes;
  for (std::int64_t tp = 1; tp <= max_tp_listed; ++tp) {
    if (works(tp)) sizes.push_back(std::to_string(tp));
  }
  throw Error(fmt::format("`{}` needs even cuts, and tp = {} gives none", convention.name(),
                          convention.facts().mesh.size("tp")),
              {.cause = cause, .works = "tp = " + join(sizes)});
}

/// Lists how a stored tensor is more than a view, and returns what reading must know in order to undo that.
Data account_for_recasting(const Convention& convention, const Match& match, const StateDict::Tensor& sample,
                           Account& account) {
  if (match.mapping->entry.has("constant")) return {};
  const Recast recast(convention, match, recasting_of(convention, match), sample.name);
  const DType dtype = recast.how.dtype.value_or(sample.dtype);
  if (!recast.how.values.is_null()) {
    account.change(sample.name,
                   fmt::format("`{}` holds {} in its place", convention.name(), recast.how.values.as_text()));
  } else if (!recast.repeats.empty()) {
    account.change(match.name, fmt::format("`{}` holds each of its values several times", convention.name()));
  } else if (dtype != sample.dtype) {
    account.change(match.name,
                   fmt::format("`{}` holds the same values as {}", convention.name(), lower(name_of(dtype))));
  }
  return recast.given(sample);
}

/// Empty if the naming does not say.
Shape stages_of(const Convention& convention, const Match& match) {
  if (match.mapping->entry.has("stages")) return convention.compute(match.mapping->entry["stages"]).as_ints();
  for (const auto& [hole, number] : match.captures) {
    if (convention["stages"].has(hole))
      return {item_of(convention.compute(convention["stages"][hole]), std::stoll(number)).as_count(0)};
  }
  return {};
}

void require_axes(const Convention& convention, const Mesh& mesh) {
  const std::vector<std::string> axes = convention["axes"].as_texts();
  for (const auto& [axis, size] : mesh.axes()) {
    if (size > 1 && !contains(axes, axis)) {
      throw Error(fmt::format("`{}` cannot be laid out over {}", convention.name(), axis),
                  {.works = axes.empty() ? "no layout" : "a layout of only " + join(axes)});
    }
  }
}

}  // namespace

StateDict apply_views(const Convention& convention, StateDict logical, const StoringOptions& options) {
  Data record;
  if (!implied_by(convention, convention.facts().shapes).empty() && !leave_out_implied(convention, logical))
    record.set("implied", false);
  if (Data amended = amend(convention, logical); !amended.is_null()) record.set("amended", std::move(amended));
  StateDict stored{{}, logical.config, logical.files, logical.metadata, logical.account};
  Storer storer(convention, options, logical);
  std::vector<std::string> unknown;
  for (std::size_t t = 0; t < logical.tensors.size(); ++t) {
    const StateDict::Tensor& tensor = logical.tensors[t];
    if (tensor.is_training_state || storer.add(tensor.name, t)) continue;
    if (convention.ignores(tensor.name)) {
      stored.account.leave_out(tensor.name, "the model computes it");
      continue;
    }
    unknown.push_back(tensor.name);
    stored.tensors.push_back(tensor);
  }
  if (!unknown.empty() && (!options.keeps_unknown || takes_known_tensors_only(convention))) {
    const bool has_scales = has_weight_scales(convention.registry(), parameters_of(stored));
    throw Error(
        fmt::format("`{}` has no place for {}", convention.name(), plural(std::ssize(unknown), "tensor")),
        {.cause = some_of(fold_numbered(unknown), 6),
         .works = has_scales
                      ? "--dequantise; another format; or --drop PATTERN, for whole modules"
                      : "another format; --drop PATTERN, to leave them out; or a naming that extends this one, with "
                        "--plugin and --output-names"});
  }
  std::set<std::string> names;
  for (const Storer::Stored& one : storer.stored()) {
    names.insert(one.match.name);
    if (one.match.mapping->entry.flag("replaces"))
      names.insert(sibling_name(*one.match.mapping, one.match.name, "weight"));
  }
  require_demanded(convention, names);
  for (const Storer::Stored& one : storer.stored()) {
    stored.tensors.push_back(storer.build(one));
    if (Data given = account_for_recasting(convention, one.match, logical.tensors[one.sample], stored.account);
        !given.is_null())
      record.set(one.match.name, std::move(given));
    if (const Data plus = convention.compute(one.match.mapping->entry["plus"]); !plus.is_null())
      shift_for_storing(plus.as_real(), stored.tensors.back(), stored.account);
    if (!one.match.mapping->entry.has("padded")) continue;
    const StateDict::Tensor& given = logical.tensors[one.sample];
    if (const std::int64_t rows = stored.tensors.back().shape[one.match.row_dim()]; rows > given.shape.front())
      stored.account.change(given.name, fmt::format("`{}` pads it with zeros to {} rows", convention.name(), rows));
  }
  if (!record.is_null()) stored.metadata.set(given_key, record.json());
  store_training_state(convention, options, logical, stored);
  return stored;
}

std::vector<PlannedTensor> cuts_of(const Convention& convention, const StateDict& stored) {
  const Mesh& mesh = convention.facts().mesh;
  require_axes(convention, mesh);
  std::vector<PlannedTensor> tensors;
  for (const StateDict::Tensor& given : stored.tensors) {
    if (given.is_training_state) continue;
    const Shape& shape = given.shape;
    Spec spec = Spec::replicated(shape.size());
    const auto match = convention.match(given.name);
    if (match && !match->mapping->entry.has("constant")) {
      for (std::size_t d = 0; d < std::min(match->stacked.size(), shape.size()); ++d) {
        const Data& axis = convention["stacks"][match->stacked[d]];
        if (axis.is_text()) spec.dims[d].push_back({{axis.as_text()}, {{Part{1, shape[d]}}}});
      }
      if (const auto cut = mesh.size("tp") > 1 ? convention.cut(*match, shape) : std::nullopt)
        spec.dims[cut->first].push_back({{"tp"}, cut->second});
    }
    if (!shape.empty()) spec.dims.front().push_back({{"fsdp"}});
    tensors.push_back({given.name, given.dtype, shape, std::move(spec),
                       match && mesh.size("pp") > 1 ? stages_of(convention, *match) : Shape()});
  }
  require_even(convention, tensors);
  return tensors;
}

}  // namespace shardwright
