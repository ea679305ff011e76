// LoRA: the mutators that put an adapter beside its base or fold it in, and the layer that runs one there.
#include <shardwright/plugin.hpp>
#include <shardwright/state_dict.hpp>
#include <shardwright/text.hpp>
#include <shardwright/work.hpp>
#include <utility>

#include "lora_changes.hpp"
#include "lora_keys.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::lora;

/// scale × B (A x). It has no modes: its dims are cut as its base's are.
class LowRank final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"in", "out", "rank", "scale", "lookup"}; }

  void declare(const Data& /*attributes*/, Declaration& holds) const override {
    holds.parameter("a", {"rank", "in"});
    holds.parameter("b", {"out", "rank"});
  }

  Value forward(Graph& g, Value x) const override {
    const Value narrow = g.attributes().flag("lookup")
                             ? g.op("embedding", {x, g.op("transpose", {g.parameter("a")}, {{"perm", Shape{1, 0}}})})
                             : g.op("matmul", {x, g.parameter("a")}, {{"trans_y", true}});
    const Value scaled = g.op("rescale", {narrow}, {{"scale", g.attributes()["scale"]}});
    return g.op("matmul", {scaled, g.parameter("b")}, {{"trans_y", true}});
  }
};

bool are_equal(const Parameter& a, const Parameter& b) {
  const Callbacks none;
  Work work(1, none);
  return have_equal_values({a.name, a.dtype, a.shape(), a.source}, {b.name, b.dtype, b.shape(), b.source}, work);
}

/// Makes the changes to one tree. Whole tensors come first, since one may be loaded into a weight that another module's
/// update adds to.
class Joiner {
 public:
  Joiner(Joining how, const Data& config, const std::vector<Place>& places, const Changes& changes)
      : how_(how), config_(config), ties_(places), changes_(changes) {}

  void run() {
    for (const Replacement& replacement : changes_.replacements) replace(replacement);
    for (const TrainedRows& rows : changes_.rows) set_rows(rows);
    for (const Addition& addition : changes_.additions) add(addition);
    const auto recent = make_recent_factors();
    for (auto& entry : patches_) {
      auto& [place, patches] = entry.second;
      separate({place});
      const ParameterPtr weight = widened(*place.held());
      if (weight->source) weight->source = patched(weight->source, weight->shape(), std::move(patches), recent);
      place.module->set(place.name, weight);
    }
    if (how_ != Joining::carry) return;
    for (const auto& [place, tensor] : changes_.spare) park(place, tensor);
  }

 private:
  /// A copy that is f32, and whose source may be wrapped.
  ParameterPtr widened(const Parameter& weight) const {
    require_plain(weight);
    ParameterPtr copy = cast(weight, DType::f32);
    copy->encoded = nullptr;
    return copy;
  }

  void require_plain(const Parameter& weight) const {
    if (weight.encoded && how_ == Joining::fold)
      throw Error("cannot fold the adapter into " + weight.name,
                  {.cause = "it is quantised", .works = "--dequantise; or split the adapter on its own, with --base"});
  }

  /// The tensor at these places is about to change for them alone. A table and a head become two tensors, each named
  /// by its place. No config can part any other shared tensor.
  void separate(const std::vector<Place>& places) const {
    const Place& place = places.front();
    const std::vector<Place> others = ties_.others(place);
    if (std::ranges::all_of(others, [&](const Place& other) { return contains(places, other); })) return;
    require_plain(*place.held());
    const std::string& kind = place.module->kind;
    if (others.size() > 1 || (!kind.empty() && others.front().module->kind == kind)) {
      throw Error("cannot fold the adapter into " + place.path(),
                  {.cause = others.front().path() + " is the same tensor, and the adapter treats them apart",
                   .works = "keep the adapter beside the model: split it on its own, with --base"});
    }
    for (const Place& one : {place, others.front()}) {
      const auto own = std::make_shared<Parameter>(*one.held());
      own->name = one.path();
      one.module->set(one.name, own);
    }
  }

  /// Keeps a tensor that no layer describes, whole, on the stage of `place`.
  void park(const Place& place, const ParameterPtr& tensor) {
    place.block->set("adapter_" + std::to_string(parked_++), tensor);
  }

  void add_patches(const std::vector<Target::Piece>& pieces, const std::shared_ptr<const Update>& update,
                   const ParameterPtr& values) {
    for (const auto& [place, stored, held] : pieces) {
      auto& patches = patches_.try_emplace(place.path(), place, std::vector<Patch>()).first->second.second;
      patches.push_back({stored, held, update, values});
    }
  }

  const Replacement* replacement_at(const Place& place) const {
    const auto found = std::ranges::find_if(changes_.replacements,
                                            [&](const Replacement& one) { return one.target->place() == place; });
    return found == changes_.replacements.end() ? nullptr : &*found;
  }

  void replace(const Replacement& replacement) {
    const Place& place = replacement.target->place();
    if (!replacement.target->is_whole) {
      if (how_ == Joining::carry) return park(place, replacement.values);
      return add_patches(replacement.target->matrices(), nullptr, replacement.values);
    }
    if (contains(replaced_, place)) return;
    // PEFT saves a tensor that is tied under each of its names.
    std::vector<Place> places{place};
    for (const Place& other : replacement.is_copy ? std::vector<Place>() : ties_.others(place)) {
      const Replacement* own = replacement_at(other);
      if (own != nullptr && (how_ != Joining::fold || own->is_copy || !are_equal(*own->values, *replacement.values)))
        continue;
      places.push_back(other);
      replaced_.push_back(other);
    }
    if (how_ == Joining::fold) separate(places);
    const ParameterPtr old = place.held();
    ParameterPtr fresh = replacement.values;
    fresh->dims = old->dims;
    if (how_ == Joining::fold) {
      require_plain(*old);
      fresh = cast(*fresh, DType::f32);
      fresh->name = old->name;
      fresh->keeps_precision = old->keeps_precision;
    }
    for (const Place& one : places) one.module->set(one.name, fresh);
  }

  const TrainedRows* rows_at(const Place& place) const {
    const auto found = std::ranges::find(changes_.rows, place, &TrainedRows::place);
    return found == changes_.rows.end() ? nullptr : &*found;
  }

  /// As in PEFT, a tied head takes its table's rows, unless it is a copy or has others of its own.
  bool follows(const Place& head, const TrainedRows* table) const {
    const TrainedRows* own = rows_at(head);
    const Replacement* whole = replacement_at(head);
    return table != nullptr && (own == nullptr || own->numbers.empty() || own->numbers == table->numbers) &&
           (whole == nullptr || !whole->is_copy);
  }

  void set_rows(const TrainedRows& rows) {
    if (how_ == Joining::carry) return park(rows.place, rows.values);
    const std::vector<Place> group = ties_.group(rows.place);
    const bool is_table = group.front() == rows.place;
    if (!is_table && follows(rows.place, rows_at(group.front()))) return;
    if (rows.numbers.empty())
      refuse_shape(*rows.values, rows.place.path(), "`trainable_token_indices` names no rows of that");
    std::vector<Place> places{rows.place};
    for (const Place& head : std::span(group).subspan(1)) {
      if (is_table && follows(head, &rows)) places.push_back(head);
    }
    separate(places);
    std::map<ParameterPtr, ParameterPtr> changed;
    for (const Place& place : places) {
      ParameterPtr& table = changed[place.held()];
      if (!table) {
        table = widened(*place.held());
        if (table->source) table->source = with_rows(table->source, rows.numbers, *rows.values);
      }
      place.module->set(place.name, table);
    }
  }

  void require_tied_update(const Place& place) const {
    for (const Place& other : config_.flag("ensure_weight_tying") ? ties_.others(place) : std::vector<Place>()) {
      if (std::ranges::any_of(changes_.additions, [&](const Addition& one) { return one.target->place() == other; }))
        continue;
      throw Error("`ensure_weight_tying` gives " + other.module_path + " the update of " + place.module_path +
                      ", but the adapter has no tensors for it",
                  {.where = config_["ensure_weight_tying"].origin(),
                   .works = "an adapter with both; or PEFT's own merge_and_unload"});
    }
  }

  void add(const Addition& addition) {
    const Target& target = *addition.target;
    const Update& update = addition.update;
    const Place& place = target.place();
    require_tied_update(place);
    const bool is_modules = target.is_whole && target.shape.size() == 2 && place.name == "weight";
    if (how_ == Joining::carry) {
      if (is_modules) return put_beside(place, update);
      for (const ParameterPtr& tensor : update.all()) park(place, tensor);
      return;
    }
    // A layer may read a weight that lies in a module below it, which is then never run.
    const bool is_run = is_modules && place.module->roles.contains("weight") && !addition.is_to_tensor;
    if (how_ == Joining::attach && is_run && !update.magnitude && !update.bias) return put_beside(place, update);
    const bool is_kernel = update.a->dims.size() > 2;
    add_patches(is_kernel ? target.pieces : target.matrices(), std::make_shared<const Update>(update), nullptr);
    if (!update.bias) return;
    const Place& at = addition.bias->place();
    const ParameterPtr bias = widened(*at.held());
    if (bias->source) bias->source = shifted(bias->source, *update.bias, update.scale);
    at.module->set(at.name, bias);
  }

  static void put_beside(const Place& place, const Update& update) {
    Module& module = *place.module;
    const std::vector<std::string> names =
        module.roles.contains("weight") ? module.roles.at("weight").dims : std::vector<std::string>(2);
    const std::string& out = names[update.out_dim];
    update.a->dims[1] = place.held()->dims[1 - update.out_dim];
    update.b->dims[0] = place.held()->dims[update.out_dim];
    const auto beside = std::make_shared<Module>("lora");
    beside->attributes = {{"scale", update.scale}, {"lookup", update.is_lookup}};
    beside->roles = {{"a", {"a", {"rank", names[1 - update.out_dim]}}}, {"b", {"b", {out, "rank"}}}};
    beside->set("a", update.a);
    beside->set("b", update.b);
    for (const auto& [role, tensor] : {std::pair{"magnitude", update.magnitude}, {"bias", update.bias}}) {
      if (!tensor) continue;
      beside->set(role, tensor);
      if (tensor->dims.size() != 1) continue;
      tensor->dims = {update.b->dims[0]};
      beside->roles[role] = {role, {out}};
    }
    module.set("lora", beside);
    module.roles["lora"] = {"lora"};
    module.addends.emplace_back("lora");
  }

  Joining how_;
  const Data& config_;
  Ties ties_;
  const Changes& changes_;
  /// The places that took another's replacement.
  std::vector<Place> replaced_;
  /// By path. A stack may take one for each of its matrices.
  std::map<std::string, std::pair<Place, std::vector<Patch>>> patches_;
  std::int64_t parked_ = 0;
};

class Join final : public Mutator {
 public:
  Join(Joining how, Data config, Adapter::Tensors tensors, Data base_config)
      : how_(how), config_(std::move(config)), tensors_(std::move(tensors)), base_config_(std::move(base_config)) {}

 private:
  NodePtr visit_module(const std::string& /*path*/, const std::shared_ptr<Module>& root) override {
    std::vector<Place> places;
    list_places("", *root, nullptr, places);
    const Targets targets(places);
    const Changes changes = changes_to(targets, config_, tensors_, base_config_);
    Joiner(how_, config_, places, changes).run();
    return root;
  }

  Joining how_;
  Data config_;
  Adapter::Tensors tensors_;
  Data base_config_;
};

class Lora final : public Adapter {
 public:
  std::unique_ptr<Mutator> attach(const Data& config, const Tensors& tensors) const override {
    return join(Joining::attach, config, tensors, {});
  }
  std::unique_ptr<Mutator> fold(const Data& config, const Tensors& tensors) const override {
    return join(Joining::fold, config, tensors, {});
  }
  std::unique_ptr<Mutator> join(Joining how, const Data& config, const Tensors& tensors,
                                const Data& base_config) const override {
    return std::make_unique<Join>(how, config, tensors, base_config);
  }
  std::vector<TrainedTensor> trained_on(const Data& config, const Tensors& tensors) const override {
    return trained_tensors(config, tensors);
  }
  std::optional<KnownKeys> known_keys() const override { return lora_keys(); }
};

}  // namespace

SHARDWRIGHT_PLUGIN("lora", registry) {
  registry.add_layer<LowRank>("lora", {});
  registry.add<Lora>("lora");
}
