#include "checkpoint/rearranging.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>
#include <shardwright/training_state.hpp>
#include <unordered_map>
#include <unordered_set>

#include "checkpoint/namings/view.hpp"

namespace shardwright {
namespace {

class Rearranger {
 public:
  Rearranger(const StateDict& state, const Arrangement& own) : state_(state) {
    for (const StateDict::Tensor& tensor : state.tensors) {
      if (tensor.owner) {
        followers_[tensor.owner->parameter].push_back(&tensor);
      } else {
        tensors_[tensor.name] = &tensor;
      }
    }
    for (const Composite& holder : own) {
      const auto tensor = tensors_.find(holder.name);
      if (tensor == tensors_.end()) continue;
      for (const View& view : holder.parts) parts_.emplace(view.name, Part{&holder, &view, tensor->second});
    }
  }

  void make(const Composite& wanted) {
    std::vector<Part*> parts;
    for (const View& view : wanted.parts) {
      const auto found = parts_.find(view.name);
      if (found == parts_.end()) return;
      parts.push_back(&found->second);
    }
    if (parts.empty()) return;
    for (Part* part : parts) part->is_used = true;
    const Part& first = *parts.front();
    const bool is_renamed = first.holder->shape == wanted.shape && first.holder->parts == wanted.parts;
    if (is_renamed && first.holder->name == wanted.name) return;
    std::vector<const Tensor*> holders;
    holders.reserve(parts.size());
    for (const Part* part : parts) holders.push_back(part->tensor);
    Tensor& made = replace(holders, is_renamed ? *first.tensor : joined(wanted, parts, holders));
    made.name = wanted.name;
    if (made.entry) made.entry = moved_entry(*made.entry, {"", first.holder->name, ""}, wanted.name);
    if (const auto items = followers_.find(first.holder->name); items != followers_.end()) {
      for (const Tensor* item : items->second) follow(*item, wanted, parts, is_renamed);
    }
  }

  void require_all_parts(const Arrangement& own) const {
    for (const Composite& holder : own) {
      const auto tensor = tensors_.find(holder.name);
      if (tensor == tensors_.end() || !replaced_.contains(tensor->second)) continue;
      for (const View& view : holder.parts) {
        if (parts_.at(view.name).is_used) continue;
        throw Error(fmt::format("cannot store {} otherwise", holder.name),
                    {.cause = fmt::format("its part {} would have no place", view.name)});
      }
      const auto items = followers_.find(holder.name);
      if (items == followers_.end()) continue;
      for (const Tensor* item : items->second) {
        if (!replaced_.contains(item)) throw cannot_follow(*item, "the tensors that it is joined with have none");
      }
    }
  }

  /// Returns the names of the model's tensors that were replaced.
  std::vector<std::string> finish(std::vector<StateDict::Tensor>& result) {
    std::vector<std::string> changed;
    if (replaced_.empty()) return changed;
    std::vector<Tensor> all;
    for (const Tensor& tensor : state_.tensors) {
      if (const auto found = replaced_.find(&tensor); found != replaced_.end()) {
        if (!tensor.is_training_state) changed.push_back(tensor.name);
        std::ranges::move(found->second, std::back_inserter(all));
      } else {
        all.push_back(tensor);
      }
    }
    std::unordered_set<std::string_view> names;
    for (const Tensor& tensor : all) {
      if (names.insert(tensor.name).second) continue;
      throw Error(fmt::format("two tensors would be called {}", tensor.name), {.works = "--drop " + tensor.name});
    }
    result = std::move(all);
    return changed;
  }

 private:
  using Tensor = StateDict::Tensor;

  struct Part {
    const Composite* holder;
    const View* view;
    const Tensor* tensor;
    bool is_used = false;
  };

  static Error cannot_follow(const Tensor& item, const std::string& cause) {
    return Error(fmt::format("the training state {} cannot follow its parameter", item.name),
                 {.cause = cause, .works = "--weights-only"});
  }

  /// The new tensor goes where the first of the old ones was.
  Tensor& replace(const std::vector<const Tensor*>& old, Tensor made) {
    for (const Tensor* tensor : old) replaced_[tensor];
    return replaced_[old.front()].emplace_back(std::move(made));
  }

  /// `holders` are the parts' tensors, or training state of their shapes.
  static Tensor joined(const Composite& wanted, const std::vector<Part*>& parts,
                       const std::vector<const Tensor*>& holders) {
    Tensor made = *holders.front();
    made.shape = wanted.shape;
    std::vector<std::shared_ptr<const Source>> sources;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const View& view = *parts[i]->view;
      const Tensor& holder = *holders[i];
      if (view.logical_shape() != wanted.parts[i].logical_shape()) {
        throw Error(fmt::format("{} is {}, but its place in {} is {}", view.name, bracketed(view.logical_shape()),
                                wanted.name, bracketed(wanted.parts[i].logical_shape())));
      }
      if (holder.dtype != made.dtype) {
        throw Error(fmt::format("{} and {} cannot be joined in {}", made.name, holder.name, wanted.name),
                    {.cause = fmt::format("one is {} and the other {}", name_of(made.dtype), name_of(holder.dtype))});
      }
      if (holder.source) sources.push_back(source_through(view, holder.shape, holder.dtype, holder.source));
    }
    made.source = sources.size() == parts.size() ? source_from(wanted, made.dtype, sources) : nullptr;
    return made;
  }

  const Tensor& same_item(const Tensor& item, const Part& part) const {
    if (const auto items = followers_.find(part.holder->name); items != followers_.end()) {
      for (const Tensor* other : items->second) {
        if (other->owner->before == item.owner->before && other->owner->after == item.owner->after) return *other;
      }
    }
    throw cannot_follow(item, fmt::format("{} has none", part.holder->name));
  }

  /// A moment is joined as its parameter is. A count of steps or a setting is the first part's.
  void follow(const Tensor& item, const Composite& wanted, const std::vector<Part*>& parts, bool is_renamed) {
    const bool is_copied = is_renamed || item.entry->is_opaque || count(item.shape) == 1;
    std::vector<const Tensor*> items;
    for (const Part* part : parts) {
      items.push_back(&same_item(item, *part));
      if (!is_copied && items.back()->shape != part->holder->shape)
        throw cannot_follow(*items.back(), "it has another shape, so it has no parts to take");
    }
    Tensor& made = replace(items, is_copied ? item : joined(wanted, parts, items));
    made.name = item.owner->with(wanted.name);
    made.entry = moved_entry(*item.entry, *item.owner, wanted.name);
    made.owner->parameter = wanted.name;
  }

  const StateDict& state_;
  std::unordered_map<std::string_view, const Tensor*> tensors_;
  std::unordered_map<std::string_view, std::vector<const Tensor*>> followers_;
  std::unordered_map<std::string_view, Part> parts_;
  std::unordered_map<const Tensor*, std::vector<Tensor>> replaced_;
};

}  // namespace

std::vector<std::string> rearrange(StateDict& state, const Arrangement& own, const Arrangement& wanted) {
  Rearranger rearranger(state, own);
  for (const Composite& tensor : wanted) rearranger.make(tensor);
  rearranger.require_all_parts(own);
  return rearranger.finish(state.tensors);
}

Arrangement parts_of(const Arrangement& arrangement) {
  Arrangement parts;
  for (const Composite& tensor : arrangement) {
    for (const View& part : tensor.parts)
      parts.push_back({part.name, tensor.dtype, part.logical_shape(), {whole_view(part.name, part.logical_shape())}});
  }
  return parts;
}

}  // namespace shardwright
