#include "checkpoint/namings/naming.hpp"

#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/model_library.hpp>
#include <shardwright/text.hpp>

#include "base/parse.hpp"
#include "checkpoint/namings/companions.hpp"
#include "checkpoint/namings/recasting.hpp"
#include "model/expression.hpp"

namespace shardwright {
namespace {

constexpr int max_depth = 32;
/// Of the logical tensors in one stored tensor, of the segments of one, and of a constant's elements.
constexpr std::int64_t max_parts = 200'000;
/// Of a list with an item for each layer.
constexpr std::int64_t max_list_items = 2048;

/// One value where a list is expected stands for each part.
const Data& for_part(const Data& value, std::size_t part) {
  if (!value.is_list()) return value;
  if (part >= value.as_list().size()) throw Error("the list needs an item for each part", {.where = value.origin()});
  return value.as_list()[part];
}

std::int64_t sum_of(const Shape& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}, checked_add);
}

/// In each head, the logical rows j and head / 2 + j are the stored rows 2j and 2j + 1.
void add_rows(std::vector<Segment>& segments, Segment rows, std::int64_t rotary_head) {
  if (rotary_head == 0) return segments.push_back(rows);
  if (rotary_head % 2 != 0 || rows.size % rotary_head != 0 ||
      std::ssize(segments) + rows.size / rotary_head > max_parts)
    throw Error(fmt::format("{} rows do not form rotary heads of {}", rows.size, rotary_head));
  for (std::int64_t head = 0; head < rows.size; head += rotary_head) {
    for (const std::int64_t half : {0, 1})
      segments.push_back({rows.logical + head + half * rotary_head / 2, rows.stored + head + half, rotary_head / 2, 2});
  }
}

/// A part that is one of several in its logical tensor, where they take turns as in a stored one.
struct Slot {
  Slot(const Data& within, const Data& slot) {
    const Shape rows = within.at("rows").as_ints();
    const std::int64_t groups = within.has("groups") ? within["groups"].as_count() : 1;
    const std::int64_t own = slot.as_count(0);
    if (own >= std::ssize(rows) || groups > max_parts ||
        std::ranges::any_of(rows, [&](std::int64_t one) { return one <= 0 || one % groups != 0; }))
      throw Error(fmt::format("{} rows do not form {} groups", bracketed(rows), groups), {.where = slot.origin()});
    total = sum_of(rows);
    size = rows[static_cast<std::size_t>(own)];
    run = size / groups;
    period = total / groups;
    first = sum_of(Shape(rows.begin(), rows.begin() + own)) / groups;
  }

  /// `rows.logical` counts within the part.
  void add_to(std::vector<Segment>& segments, Segment rows, std::int64_t rotary_head) const {
    while (rows.size > 0) {
      const std::int64_t taken = std::min(rows.size, run - rows.logical % run);
      add_rows(segments, {rows.logical / run * period + first + rows.logical % run, rows.stored, taken}, rotary_head);
      rows = {rows.logical + taken, rows.stored + taken, rows.size - taken};
    }
  }

  std::int64_t total = 0;
  std::int64_t size = 0;
  std::int64_t run = 0;
  std::int64_t period = 0;
  std::int64_t first = 0;
};

std::optional<Slot> slot_of(const Convention& convention, const Data& entry, std::size_t part) {
  const Data within = convention.compute(for_part(entry["within"], part));
  return within.is_table() ? std::optional(Slot(within, for_part(entry.at("slot"), part))) : std::nullopt;
}

/// Gives a view the stored rows of one part, which lie as `turn` does in each of `groups` periods.
void add_part(View& view, const std::optional<Slot>& slot, Segment turn, std::int64_t groups, std::int64_t period,
              std::int64_t rotary_head) {
  turn.logical = slot ? 0 : view.shape.front();
  for (std::int64_t group = 0; group < groups; ++group, turn.logical += turn.size, turn.stored += period)
    slot ? slot->add_to(view.rows, turn, rotary_head) : add_rows(view.rows, turn, rotary_head);
  view.shape.front() = slot ? slot->total : turn.logical;
}

Grain grain_of(const Convention& convention, const Convention::Match& match) {
  const Data& entry = match.mapping->entry;
  const bool is_strided = entry.flag("stride");
  const bool is_companion = entry.has("companion");
  // Reading takes the ranks as they come, and needs units only to know which were repeated.
  const bool needs_units = entry.has("repeats") || (convention.facts().writing && !is_companion);
  const Data units = needs_units ? convention.compute(entry["units"]) : Data();
  const Data leaders = convention.compute(entry["repeats"]);
  const std::int64_t shares =
      entry.has("shares") ? std::min(convention.compute(entry["shares"]).as_count(), max_parts) : 1;
  const Shape rows = is_strided ? convention.part_rows(match, std::ssize(match.mapping->holds)) : Shape(shares, 1);
  Grain grain{{}, 1};
  for (std::size_t p = 0; p < rows.size(); ++p) {
    const std::int64_t own = units.is_null() ? 0 : for_part(units, p).as_count();
    // Where several heads share a row of scales, the ranks must divide those rows.
    if (is_companion && own > 0 && rows[p] % own != 0) {
      grain.parts.push_back({rows[p]});
    } else {
      grain.parts.push_back({rows[p], own, leaders.is_null() || leaders.as_count() == own ? 0 : leaders.as_count()});
    }
  }
  return grain;
}

/// The lists in which a naming's own items come before those that it inherits.
bool is_joined(const std::string& key) {
  return key == "tensor" || key == "scope" || key == "copy" || key == "harmless" || key == "companion" ||
         key == "implied";
}

void inherit(Data& merged, const Data& description) {
  for (const auto& [key, own] : description.as_table()) {
    Data value = own.is_table() && merged.has(key) ? merged[key] : own;
    for (const auto& [name, item] : own.is_table() ? own.as_table() : Data::Table()) value.set(name, item);
    for (const Data& item : is_joined(key) ? merged[key].as_list() : Data::List()) value.push(item);
    merged.set(key, std::move(value));
  }
}

void check_naming(const Data& description) {
  description.allow_only(
      {"extends",   "detect",      "applies",     "needs",     "axes",     "stacks",    "numbered", "ignore", "sizes",
       "shapes",    "unsupported", "underivable", "caveats",   "config",   "arguments", "layout",   "tensor", "blocks",
       "null_keys", "settings",    "stated",      "refused",   "harmless", "counts",    "scope",    "copy",   "nested",
       "unwritten", "arrangement", "row_shapes",  "companion", "implied",  "amended",   "stages"});
  for (const Data& companion : description["companion"].as_list()) {
    companion.allow_only({"name", "when", "sizes", "refused", "required", "beside", "replaces", "per", "uncut", "dtype",
                          "from", "scalar", "repeated", "restored", "shared", "turned", "transposed", "squeezed"});
  }
  for (const Data& implied : description["implied"].as_list())
    implied.allow_only({"name", "beside", "when", "size", "runs"});
  for (const Data& scope : description["scope"].as_list())
    scope.allow_only({"name", "stored", "holds", "when", "written", "first", "sizes"});
  for (const Data& copy : description["copy"].as_list()) copy.allow_only({"name", "of", "beside", "when"});
  for (const auto& setting : description["settings"].as_table())
    setting.second.allow_only({"value", "keys", "set", "yields"});
  for (const auto& [name, statement] : description["stated"].as_table()) {
    if (name != "when") statement.allow_only({"by", "value"});
  }
  for (const Data& mapping : description["tensor"].as_list()) {
    mapping.allow_only({"stored",     "holds",  "when",     "written", "rows",  "groups",  "stacked",  "rotary",
                        "transposed", "padded", "cut",      "stride",  "units", "repeats", "constant", "bias",
                        "required",   "in",     "within",   "slot",    "plus",  "packed",  "stages",   "shares",
                        "dtype",      "values", "restored", "turned",  "summed"});
  }
}

}  // namespace

Naming::Naming(const std::filesystem::path& file) : description_(file, check_naming) {}

Data Naming::resolved(const Registry& registry, int depth) const {
  const Data& description = description_.get();
  const Data& parent = description["extends"];
  if (parent.is_null()) return description;
  if (depth > max_depth) throw Error("a naming extends itself", {.where = parent.origin()});
  Data merged;
  for (const std::string& name : parent.is_text() ? std::vector{parent.as_text()} : parent.as_texts())
    inherit(merged, registry.get<Naming>(name, parent.origin()).resolved(registry, depth + 1));
  inherit(merged, description);
  return merged;
}

Convention::Convention(const Registry& registry, const Data& name, Facts facts)
    : name_(name.as_text()),
      description_(registry.get<Naming>(name_, name.origin()).resolved(registry)),
      ignored_(NamePattern::all_in(description_["ignore"])),
      facts_(std::move(facts)),
      registry_(&registry) {}

const std::vector<Mapping>& Convention::mappings() const {
  if (mappings_) return *mappings_;
  const Data::List& scopes = description_["scope"].as_list();
  for (const Data& entry : description_["tensor"].as_list()) {
    if (entry.has("in") && std::ranges::none_of(scopes, [&](const Data& one) { return one["name"] == entry["in"]; }))
      throw Error(fmt::format("no scope is called {}", entry["in"].json()), {.where = entry["in"].origin()});
  }
  Data::List in_force;
  for (const Data& scope : scopes) {
    if (holds(scope["when"])) in_force.emplace_back(scope).set("first", compute(scope["first"]));
  }
  return mappings_.emplace(mappings_of(entries_with_companions(*this), in_force));
}

std::string Convention::settings_table() const {
  const std::string key = description_.text("nested");
  return !key.empty() && facts_.config[key].is_table() ? key : "";
}

const Data& Convention::configured(const std::string& key) const {
  const Data& whole = reading_->whole_config();
  const std::string table = settings_table();
  return !table.empty() && whole[table].has(key) ? whole[table][key] : whole[key];
}

Convention Convention::with(Facts facts) const {
  Convention other = *this;
  other.facts_ = std::move(facts);
  other.mappings_.reset();
  other.sizes_.clear();
  other.reading_.reset();
  return other;
}

Data Convention::lookup(const std::string& name, bool optional, const Data& asked_by) const {
  const std::vector<std::string> keys = split(name, '.');
  const std::string& first = keys.front();
  if (name == "tp" || name == "pp" || name == "ep") return facts_.mesh.size(name);
  if (name == "dtype") return facts_.dtype;
  if (name == "writing" || name == "derived") return name == "writing" ? facts_.writing : facts_.derived;
  if (name == "own") return facts_.own;
  if (name == "tied" && facts_.untied) return false;
  if (!reading_) reading_ = std::make_shared<Reading>(*registry_, "", facts_.config);
  if (first == "family" && keys.size() > 1) return reading_->value(name.substr(first.size() + 1), optional);
  if (description_["shapes"].has(name)) {
    const auto found = (*facts_.shapes).find(description_["shapes"].text(name));
    if (found == facts_.shapes.end() && !optional)
      throw Error(fmt::format("the tensor {} is missing", description_["shapes"].text(name)));
    return found == facts_.shapes.end() ? Data() : Data(found->second);
  }
  const bool is_size = description_["sizes"].has(first);
  if (is_size && !sizes_.contains(first)) {
    if (++depth_ > max_depth)
      throw Error(fmt::format("`{}` is defined by itself", first), {.where = asked_by.origin()});
    const std::unique_ptr<int, void (*)(int*)> leave(&depth_, [](int* depth) { --*depth; });
    sizes_[first] = compute(description_["sizes"][first]);
  }
  const Data* value = is_size ? &sizes_.at(first) : first == "args" ? &facts_.arguments : &configured(first);
  for (std::size_t i = 1; i < keys.size(); ++i) value = &(*value)[keys[i]];
  if (!value->is_null() || optional || is_size) return *value;
  throw Error(first == "args" ? fmt::format("the stored arguments have no `{}`", keys.back())
                              : fmt::format("no config.json gives `{}`", name));
}

Data Convention::answer(const std::string& question, const std::string& name, const Data& asked_by) const {
  if (question == "length") return lookup(name, true, asked_by).as_list().size();
  if (question == "is_list") return lookup(name, true, asked_by).is_list();
  if (question == "stored" || question == "shape" || question == "modules") return answer_about_tensors(question, name);
  if (question != "has") return {};
  // A key that is null is there, which for some keys means other than their default.
  const std::string_view prefix = "args.";
  const bool is_argument = name.starts_with(prefix);
  const auto is_in = [key = name.substr(is_argument ? prefix.size() : 0)](const Data& table) {
    return std::ranges::count(table.as_table(), key, &Data::Entry::first) > 0;
  };
  if (is_argument) return is_in(facts_.arguments);
  return is_in(facts_.config) || (!settings_table().empty() && is_in(facts_.config[settings_table()]));
}

Data Convention::answer_about_tensors(const std::string& question, const std::string& pattern) const {
  const std::vector<NamePattern> patterns = NamePattern::all_in(pattern);
  std::vector<std::string> names;
  std::ranges::copy_if(facts_.names, std::back_inserter(names), [&](const std::string& name) {
    return std::ranges::any_of(patterns, [&](const NamePattern& one) { return one.match(name).has_value(); });
  });
  if (question == "stored") return names.size();
  if (question == "shape") return names.empty() ? Shape() : (*facts_.shapes).at(names.front());
  for (std::string& name : names) name.resize(std::min(name.rfind('.'), name.size()));
  return names;
}

Data Convention::compute_each(const Data& source, Data locals) const {
  const Data over = compute(source["each"], locals);
  const std::int64_t size = over.is_table()  ? std::ssize(over.as_table())
                            : over.is_list() ? std::ssize(over.as_list())
                                             : over.as_count(0);
  if (size > max_list_items) throw Error("a list is too long", {.where = source.origin()});
  Data::List list;
  for (std::int64_t index = 0; index < size; ++index) {
    locals.set("index", index);
    if (over.is_table()) locals.set("value", over.as_table()[index].second);
    if (over.is_list()) locals.set("value", over.as_list()[index]);
    if (Data item = compute(source.at("item"), locals); !item.is_null()) list.push_back(std::move(item));
  }
  return list;
}

Data Convention::compute(const Data& source, const Data& locals) const {
  if (source.is_table()) {
    if (!holds(source["when"], locals)) return {};
    if (source.has("each")) return compute_each(source, locals);
    Data::Table table;
    for (const auto& [key, item] : source.as_table()) {
      if (Data value = key == "when" ? Data() : compute(item, locals); !value.is_null())
        table.emplace_back(key, std::move(value));
    }
    return table;
  }
  if (source.is_list()) {
    Data::List list;
    for (const Data& item : source.as_list()) list.push_back(compute(item, locals));
    return list;
  }
  if (!source.is_text()) return source;
  Data value = evaluate(
      parse_expression(source),
      [&](const std::string& name, bool optional) {
        return locals.has(name) ? locals[name] : lookup(name, optional, source);
      },
      [&](const std::string& question, const std::string& name) { return answer(question, name, source); });
  if (value.origin().empty()) value.set_origin(source.origin());
  return value;
}

bool Convention::holds(const Data& condition, const Data& locals) const {
  if (!condition.is_text()) return condition.is_null() || condition.as_bool();
  // As a choice, so that a key that is absent counts as false.
  Data choice = "(" + condition.as_text() + ") ? true : false";
  choice.set_origin(condition.origin());
  return compute(choice, locals).as_bool();
}

std::vector<std::string> Convention::reasons(std::string_view table) const {
  std::vector<std::string> found;
  for (const auto& [reason, condition] : description_[table].as_table()) {
    if (holds(condition)) found.push_back(reason);
  }
  return found;
}

bool Convention::ignores(const std::string& name) const {
  return std::ranges::any_of(ignored_, [&](const NamePattern& pattern) { return pattern.match(name).has_value(); });
}

std::size_t Convention::Match::row_dim() const { return stacked.size() + (mapping->entry.flag("stacked") ? 1 : 0); }

Convention::Match Convention::match_of(const Mapping& mapping, const NamePattern& stored, const Captures& captures) {
  Match match{&mapping, stored.fill(mapping.stored_captures(captures).value()), captures,
              mapping.holds.front().front().holes()};
  std::erase_if(match.stacked, [own = stored.holes()](const std::string& hole) { return contains(own, hole); });
  return match;
}

std::optional<Convention::Match> Convention::match(const std::string& stored_name) const {
  for (const Mapping& mapping : mappings()) {
    for (const NamePattern& pattern : mapping.stored) {
      if (const auto captures = pattern.match(stored_name); captures && holds(mapping.entry["when"]))
        return match_of(mapping, pattern, mapping.logical_captures(*captures));
    }
  }
  return std::nullopt;
}

Shape Convention::part_rows(const Match& match, std::int64_t total) const {
  const Data given = compute(match.mapping->entry["rows"]);
  const std::size_t parts = match.mapping->holds.size();
  const Recasting recasting = recasting_of(*this, match);
  Shape rows(parts, match.mapping->entry.flag("stacked") || recasting.is_shared ? total : total / std::int64_t(parts));
  if (recasting.is_shared || recasting.scalar) return rows;
  for (std::size_t p = 0; p < parts; ++p) {
    if (const auto slot = slot_of(*this, match.mapping->entry, p)) {
      rows[p] = slot->size;
    } else if (!given.is_null()) {
      rows[p] = for_part(given, p).as_count();
      const bool may_end_short = p + 1 == parts && (facts_.mesh.size("tp") == 1 || !match.mapping->entry.has("cut"));
      if (rows[p] % recasting.per != 0 && !may_end_short) {
        throw Error(fmt::format("`{}` cannot hold {}", name_, match.name),
                    {.cause = fmt::format("one of its rows serves {} of the weight's, and a part of that has {}",
                                          recasting.per, rows[p]),
                     .works = "another quantisation; or --dequantise"});
      }
      rows[p] = ceil_divide(rows[p], recasting.per);
    }
  }
  return rows;
}

std::vector<View> Convention::views(const Match& match, const Shape& shape) const {
  const Data& entry = match.mapping->entry;
  const std::size_t dim = match.row_dim();
  const std::size_t parts = match.mapping->holds.size();
  const bool is_stacked = entry.flag("stacked");
  const bool is_shared = recasting_of(*this, match).is_shared;
  const Shape stack(shape.begin(), shape.begin() + std::int64_t(std::min(shape.size(), match.stacked.size())));
  Shape rows = part_rows(match, dim < shape.size() ? shape[dim] : 0);
  // Whether other rows than the config's are padding, added tokens or a loss is not for a naming to say.
  if (entry.has("padded") && !facts_.writing && dim < shape.size())
    rows.back() += std::max<std::int64_t>(parts == 1 ? 1 - rows.back() : 0,
                                          shape[dim] - (is_stacked ? rows.front() : sum_of(rows)));
  const std::int64_t wanted = is_stacked || is_shared ? rows.front() : sum_of(rows);
  const Data given_groups = compute(entry["groups"]);
  const std::int64_t groups = given_groups.is_null() ? 1 : given_groups.as_count();
  if (dim >= shape.size() || (entry.has("padded") ? shape[dim] < wanted : shape[dim] != wanted) ||
      (is_stacked && shape[dim - 1] != std::int64_t(parts)) || count(stack) > max_parts / groups ||
      std::ranges::any_of(rows, [&](std::int64_t size) { return size % groups != 0; })) {
    throw Error(fmt::format("{} has the shape {}, which does not fit the config", match.name, bracketed(shape)),
                {.where = entry.origin(),
                 .cause = fmt::format("dim {} should hold {} rows{}; a last rank's file may be missing", dim,
                                      bracketed(rows), groups > 1 ? fmt::format(" in {} groups", groups) : ""),
                 .works = "all the files, with the config.json that belongs to them; or with none, and --base MODEL"});
  }

  const Data rotary = compute(entry["rotary"]);
  const bool is_transposed = entry.has("transposed") && holds(entry["transposed"]) && shape.size() - dim == 2;
  std::vector<std::optional<Slot>> slots;
  for (std::size_t p = 0; p < parts; ++p) slots.push_back(slot_of(*this, entry, p));
  std::vector<View> views;
  for (std::int64_t item = 0; item < count(stack); ++item) {
    Shape place(stack.size());
    Captures captures;
    for (std::int64_t d = std::ssize(stack) - 1, rest = item; d >= 0; rest /= stack[d--])
      captures[match.stacked[d]] = std::to_string(place[d] = rest % stack[d]);
    captures = match.mapping->logical_captures(std::move(captures));
    captures.insert(match.captures.begin(), match.captures.end());
    const std::size_t first = views.size();
    std::int64_t before = 0;
    for (std::size_t p = 0; p < parts; ++p) {
      // Parts of one name lie end to end in the logical tensor.
      const std::string name = match.mapping->holds[p].front().fill(captures);
      if (views.size() == first || views.back().name != name) {
        views.push_back({name, place, {}, Shape(shape.begin() + std::int64_t(dim), shape.end()), is_transposed});
        views.back().shape.front() = 0;
        if (is_stacked) views.back().place.push_back(std::int64_t(p));
      } else if (is_shared) {
        continue;
      }
      const std::int64_t size = rows[p] / groups;
      add_part(views.back(), slots[p], {0, before, size}, groups, wanted / groups,
               for_part(rotary, p).is_null() ? 0 : for_part(rotary, p).as_count(0));
      before += is_stacked || is_shared ? 0 : size;
    }
  }
  return views;
}

std::optional<std::pair<std::size_t, Grain>> Convention::cut(const Match& match, const Shape& shape) const {
  const Data& entry = match.mapping->entry;
  const Data given = compute(entry["cut"], {{"shape", shape}});
  if (given.is_null()) return std::nullopt;
  const auto first = static_cast<std::int64_t>(match.row_dim());
  auto dim = static_cast<std::size_t>(checked_add(first, given.as_count(-first)));
  // The bias of a row-parallel layer has no such dim.
  if (dim >= shape.size()) return std::nullopt;
  if (given.as_int() < 0) return std::pair(dim, Grain{});
  const Recasting recasting = recasting_of(*this, match);
  if (recasting.is_uncut) return std::nullopt;
  if (recasting.is_turned && shape.size() >= 2 && dim + 2 >= shape.size()) dim = 2 * shape.size() - 3 - dim;
  return std::pair(dim, grain_of(*this, match));
}

std::pair<Shape, std::vector<float>> Convention::constant(const Mapping& mapping) const {
  const Data given = compute(mapping.entry["constant"]);
  if (given.is_number()) return {{}, {static_cast<float>(given.as_real())}};
  if (given.has("fill")) return {given["shape"].as_ints(), {static_cast<float>(given["fill"].as_real())}};
  const std::int64_t size = given.at("size").as_count();
  if (size > max_parts) throw Error("a constant is too large", {.where = given["size"].origin()});
  const ModelLibrary& library = registry_->get<ModelLibrary>(default_extension);
  std::vector<float> values;
  for (std::int64_t i = 0; i < size; ++i) {
    const double frequency = std::pow(given.at("base").as_real(), -double(i) / double(size));
    values.push_back(static_cast<float>(library.scaled_frequency(frequency, given["scaling"])));
  }
  return {Shape{size}, std::move(values)};
}

}  // namespace shardwright
