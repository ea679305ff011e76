#include "targets.hpp"

#include <set>
#include <shardwright/error.hpp>

namespace shardwright::lora {
namespace {

std::string backwards(std::string_view path) { return {path.rbegin(), path.rend()}; }

bool is_plain(const View& view, const Shape& shape) { return view == whole_view(view.name, shape); }

/// Where a multimodal model may have a module of a language model, or of its body, that was loaded alone.
std::vector<std::string> paths_in_multimodal(const std::string& module) {
  constexpr std::string_view body = "model.";
  const bool is_in_body = module.starts_with(body);
  const std::string rest = module.substr(is_in_body ? body.size() : 0);
  std::vector<std::string> paths{"model.language_model." + rest, "language_model.model." + rest,
                                 "language_model." + rest};
  if (is_in_body) paths.push_back("model.text_model." + rest);
  return paths;
}

}  // namespace

std::vector<Target::Piece> Target::matrices() const {
  std::vector<Piece> all;
  for (const Piece& piece : pieces) {
    const Shape& logical = piece.stored.shape;
    if (logical.size() == 2) {
      all.push_back(piece);
      continue;
    }
    if (!is_whole || logical.size() != 3) return {};
    View member = whole_view({}, {logical[1], logical[2]});
    for (std::int64_t number = 0; number < logical[0]; ++number) {
      member.place = {number};
      all.push_back({piece.place, member, member});
    }
  }
  return all;
}

// Where two tensors claim a name, the one that has it in memory wins.
Targets::Targets(const std::vector<Place>& places) {
  std::set<const Parameter*> seen;
  std::vector<Place> renamed;
  for (const Place& place : places) {
    const auto tensor = place.held();
    if (tensor->in_memory && seen.insert(tensor.get()).second) {
      add_in_memory(place, *tensor->in_memory);
      renamed.push_back(place);
    } else {
      add_whole(place.path(), place);
    }
  }
  for (const Place& place : renamed) add_whole(place.path(), place);
  for (const Place& place : renamed) {
    for (const InMemory::Part& part : place.held()->in_memory->parts) add_saved(place, part);
  }
}

Target& Targets::entry(const std::string& path) {
  const std::size_t dot = path.rfind('.');
  Target& target = modules_[backwards(path.substr(0, dot == std::string::npos ? 0 : dot))][path.substr(dot + 1)];
  target.path = path;
  return target;
}

void Targets::add_whole(const std::string& path, const Place& place) {
  Target& target = entry(path);
  if (!target.pieces.empty()) return;
  const View all = whole_view(path, place.held()->shape());
  target = {path, all.shape, {{place, all, all}}, true};
}

void Targets::add_in_memory(const Place& place, const InMemory& in_memory) {
  const std::string& first = in_memory.parts.front().name;
  const Shape shape = place.held()->shape();
  if (std::ranges::all_of(in_memory.parts, [&](const InMemory::Part& part) {
        return part.name == first && part.shape == shape && part.stored == part.held;
      }))
    return add_whole(first, place);
  for (const InMemory::Part& part : in_memory.parts) {
    Target& target = entry(part.name);
    target.shape = part.shape;
    target.pieces.push_back({place, part.stored, part.held});
  }
}

void Targets::add_saved(const Place& place, const InMemory::Part& part) {
  if (part.saved_name.empty()) return;
  if (is_plain(part.stored, place.held()->shape())) return add_whole(part.saved_name, place);
  const View all = whole_view(part.saved_name, part.stored.logical_shape());
  if (Target& target = entry(all.name); target.pieces.empty())
    target = {all.name, all.shape, {{place, part.stored, all}}};
}

std::vector<const Targets::Held*> Targets::modules_for(const std::string& module) const {
  if (const auto found = modules_.find(backwards(module)); found != modules_.end()) return {&found->second};
  for (const std::string& path : paths_in_multimodal(module)) {
    if (const auto found = modules_.find(backwards(path)); found != modules_.end()) return {&found->second};
  }
  // The base may have been saved with a longer or a shorter prefix than the adapter was trained with.
  std::vector<const Held*> fitting;
  if (const auto found = modules_.find(backwards(module.substr(module.find('.') + 1))); found != modules_.end())
    fitting.push_back(&found->second);
  const std::string ending = backwards("." + module);
  for (auto next = modules_.lower_bound(ending); next != modules_.end() && next->first.starts_with(ending); ++next) {
    const auto is_same = [&](const Held* other) {
      return other->begin()->second.place() == next->second.begin()->second.place();
    };
    if (std::ranges::none_of(fitting, is_same)) fitting.push_back(&next->second);
  }
  return fitting;
}

bool Targets::has(const std::string& module, const std::string& part) const {
  return std::ranges::any_of(modules_for(module), [&](const Held* held) { return held->contains(part); });
}

const Targets::Held& Targets::of(const std::string& module, const std::string& tensor) const {
  const std::vector<const Held*> fitting = modules_for(module);
  if (fitting.size() == 1) return *fitting.front();
  throw Error(
      "the adapter's " + tensor + " fits " + (fitting.empty() ? "no module" : "several modules") + " of the model",
      {.cause = "the model is another, or its files name that module otherwise or tie it to another",
       .works = "the model that the adapter was trained on; if it is, PEFT's own merge_and_unload"});
}

}  // namespace shardwright::lora
