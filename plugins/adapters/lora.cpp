// LoRA: the mutators that attach an adapter or fold it in, and the layer that runs one beside its base.
#include <shardwright/plugin.hpp>
#include <utility>

#include "../ops/vector_math.hpp"
#include "lora_file.hpp"
#include "lora_keys.hpp"
#include "ties.hpp"

namespace {
using namespace shardwright;
using namespace shardwright::lora;

using ModulePtr = std::shared_ptr<Module>;
using ParameterPtr = std::shared_ptr<Parameter>;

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

std::vector<float> floats_of(const Parameter& parameter, const Region& region) {
  std::vector<float> values(static_cast<std::size_t>(count(region)));
  if (!values.empty()) cast(parameter, DType::f32)->source->read(region, std::as_writable_bytes(std::span(values)));
  return values;
}

std::vector<float> transposed(const std::vector<float>& matrix, std::int64_t rows) {
  std::vector<float> turned(matrix.size());
  for (std::int64_t i = 0, size = std::ssize(matrix); i < size; ++i)
    turned[i % (size / rows) * rows + i / (size / rows)] = matrix[i];
  return turned;
}

/// Not by BLAS, which rounds differently by the size of a product and by the processor: the bytes written must depend
/// on neither.
VECTORISED void add_row(const float* left, const float* right, std::int64_t rank, float scale, std::span<float> sums,
                        float* row) {
  std::ranges::fill(sums, 0.0F);
  for (std::int64_t r = 0; r < rank; ++r, right += sums.size()) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += left[r] * right[i];
  }
  for (std::size_t i = 0; i < sums.size(); ++i) row[i] += scale * sums[i];
}

class Folded final : public Source {
 public:
  /// `out_dim` is the dim of the weight that B's rows belong to.
  Folded(std::shared_ptr<const Source> weight, Update update, std::size_t out_dim)
      : weight_(std::move(weight)), update_(std::move(update)), out_dim_(out_dim) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    weight_->read(region, out);
    const std::int64_t rank = update_.a->dims[0].size;
    const Shape shape = shape_of(region);
    const std::vector<float> a = floats_of(*update_.a, {{{0, rank}}, region[1 - out_dim_]});
    const std::vector<float> b = floats_of(*update_.b, {region[out_dim_], {{0, rank}}});
    // [rows, rank] and [rank, columns], whichever way round the weight is.
    const std::vector<float> left = out_dim_ == 0 ? b : transposed(a, rank);
    const std::vector<float> right = out_dim_ == 0 ? a : transposed(b, shape[1]);
    std::vector<float> sums(static_cast<std::size_t>(shape[1]));
    for (std::int64_t row = 0; row < shape[0]; ++row) {
      add_row(left.data() + row * rank, right.data(), rank, static_cast<float>(update_.scale), sums,
              reinterpret_cast<float*>(out.data()) + row * shape[1]);
    }
  }

  std::vector<std::string> remarks() const override { return weight_->remarks(); }

 private:
  std::shared_ptr<const Source> weight_;
  Update update_;
  std::size_t out_dim_;
};

/// Finds the module that each part of the adapter is for, and checks that it fits.
class Joining : public Mutator {
 public:
  Joining(Data config, Adapter::Tensors tensors) : config_(std::move(config)), tensors_(std::move(tensors)) {}

 protected:
  virtual void update(Module& module, const Parameter& weight, const Update& update, std::size_t out_dim) = 0;
  virtual void replace(const Parameter& old, Parameter& fresh) = 0;
  /// The tensor at `place` is about to change for its module alone, and `others` share it.
  virtual void untie(const Place& place, const std::vector<Place>& others) = 0;
  virtual void keep_spare(Module& module, const Adapter::Tensors& spare) = 0;

 private:
  using Changes = std::map<std::string, Change>;

  NodePtr visit_module(const std::string& /*path*/, const ModulePtr& root) override {
    const Ties ties(*root);
    const Changes changes = changes_to(*root, config_, tensors_);
    // Whole tensors come first, since one may be loaded into a weight that another module's update adds to.
    for (const auto& [path, change] : changes) {
      Module& module = *root->find_as<Module>(path);
      for (const auto& entry : change.replaced) replace_at({&module, path, entry.first}, changes, ties);
      keep_spare(module, change.spare);
    }
    for (const auto& [path, change] : changes) {
      if (change.update.a) update_at({root->find_as<Module>(path).get(), path, "weight"}, changes, ties);
    }
    return root;
  }

  void replace_at(const Place& place, const Changes& changes, const Ties& ties) {
    const Change& change = changes.at(place.module_path);
    const ParameterPtr& fresh = change.replaced.at(place.name);
    const ParameterPtr old = place.held();
    if (old) require_same_vocabulary(*fresh, *old, place.path());
    require_shape(*fresh, old ? old->shape() : Shape{-1}, place.path());
    std::vector<Place> others = ties.others(place);
    const auto has_its_own = [&](const Place& other) {
      return changes.contains(other.module_path) && changes.at(other.module_path).replaced.contains(other.name);
    };
    const bool is_apart =
        (change.is_copy && !config_.flag("ensure_weight_tying")) || std::ranges::any_of(others, has_its_own);
    if (is_apart && !others.empty()) untie(place, std::exchange(others, {}));
    fresh->dims = old->dims;
    replace(*place.held(), *fresh);
    others.push_back(place);
    for (const Place& one : others) one.module->set(one.name, fresh);
  }

  void update_at(const Place& place, const Changes& changes, const Ties& ties) {
    const Update& pair = changes.at(place.module_path).update;
    const ParameterPtr weight = place.held();
    const std::size_t out_dim = out_dim_of(*place.module, pair);
    const Shape shape = weight && weight->dims.size() == 2 ? weight->shape() : Shape{-1, -1};
    const std::int64_t rank = pair.a->dims[0].size;
    require_shape(*pair.a, {rank, shape[1 - out_dim]}, place.module_path);
    require_shape(*pair.b, {shape[out_dim], rank}, place.module_path);
    const std::vector<Place> others = ties.others(place);
    for (const Place& other : others) {
      if (!config_.flag("ensure_weight_tying") || changes.contains(other.module_path)) continue;
      throw Error("`ensure_weight_tying` gives " + other.module_path + " the update of " + place.module_path +
                      ", but the adapter has no tensors for it",
                  {.where = config_["ensure_weight_tying"].origin(),
                   .works = "an adapter with both; or PEFT's own merge_and_unload"});
    }
    if (!others.empty()) untie(place, others);
    update(*place.module, *place.held(), pair, out_dim);
  }

  std::size_t out_dim_of(const Module& module, const Update& update) const {
    if (update.is_lookup) return 1;
    if (!module.roles.contains("weight")) return config_.flag("fan_in_fan_out") ? 1 : 0;
    return module.roles.at("weight").dims == std::vector<std::string>{"in", "out"} ? 1 : 0;
  }

  static void require_same_vocabulary(const Parameter& fresh, const Parameter& old, const std::string& path) {
    const bool is_table = path.find("embed") != std::string::npos || path.find("lm_head") != std::string::npos ||
                          path.find("wte") != std::string::npos;
    if (!is_table || fresh.dims.size() != 2 || old.dims.size() != 2 || fresh.dims[1].size != old.dims[1].size ||
        fresh.dims[0].size == old.dims[0].size)
      return;
    const std::string rows = std::to_string(fresh.dims[0].size);
    throw Error("the adapter's " + fresh.name + " has " + rows + " rows, and the base's " + path + " has " +
                    std::to_string(old.dims[0].size),
                {.cause = "the vocabulary was resized before training, as it is when tokens are added; resizing the "
                          "base is not implemented",
                 .works = "a base that was saved after transformers' resize_token_embeddings(" + rows + ")"});
  }

  static void require_shape(const Parameter& tensor, const Shape& shape, const std::string& path) {
    if (tensor.shape() == shape) return;
    throw Error("the adapter's " + tensor.name + " " + Data(tensor.shape()).json() + " does not fit " + path,
                {.cause = std::ranges::count(shape, -1) > 0 ? "the model has no such tensor there"
                                                            : "it would have to be " + Data(shape).json(),
                 .works = "the model that the adapter was trained on"});
  }

  Data config_;
  Adapter::Tensors tensors_;
};

class Attach final : public Joining {
 public:
  using Joining::Joining;

 private:
  void update(Module& module, const Parameter& weight, const Update& update, std::size_t out_dim) override {
    const std::vector<std::string> names =
        module.roles.contains("weight") ? module.roles.at("weight").dims : std::vector<std::string>(2);
    update.a->dims[1] = weight.dims[1 - out_dim];
    update.b->dims[0] = weight.dims[out_dim];
    const auto beside = std::make_shared<Module>("lora");
    beside->attributes = {{"scale", update.scale}, {"lookup", update.is_lookup}};
    beside->roles = {{"a", {"a", {"rank", names[1 - out_dim]}}}, {"b", {"b", {names[out_dim], "rank"}}}};
    beside->set("a", update.a);
    beside->set("b", update.b);
    module.set("lora", beside);
    module.roles["lora"] = {"lora"};
    module.addends.emplace_back("lora");
  }

  void replace(const Parameter& /*old*/, Parameter& /*fresh*/) override {}
  void untie(const Place& /*place*/, const std::vector<Place>& /*others*/) override {}

  void keep_spare(Module& module, const Adapter::Tensors& spare) override {
    for (std::size_t i = 0; i < spare.size(); ++i) module.set("spare_" + std::to_string(i), spare[i]);
  }
};

class Fold final : public Joining {
 public:
  using Joining::Joining;

 private:
  void update(Module& module, const Parameter& weight, const Update& update, std::size_t out_dim) override {
    require_plain(weight);
    const ParameterPtr folded = cast(weight, DType::f32);
    if (folded->source) folded->source = std::make_shared<Folded>(folded->source, update, out_dim);
    module.set("weight", folded);
  }

  void replace(const Parameter& old, Parameter& fresh) override {
    require_plain(old);
    fresh = *cast(fresh, DType::f32);
    fresh.name = old.name;
    fresh.keeps_precision = old.keeps_precision;
  }

  /// A table and a head become two tensors, each named by its place. No config can part any other shared tensor.
  void untie(const Place& place, const std::vector<Place>& others) override {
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

  void keep_spare(Module& /*module*/, const Adapter::Tensors& /*spare*/) override {}

  static void require_plain(const Parameter& weight) {
    if (weight.encoded)
      throw Error("cannot fold the adapter into " + weight.name,
                  {.cause = "it is quantised", .works = "--dequantise; or split the adapter on its own, with --base"});
  }
};

class Lora final : public Adapter {
 public:
  std::unique_ptr<Mutator> attach(const Data& config, const Tensors& tensors) const override {
    return std::make_unique<Attach>(config, tensors);
  }
  std::unique_ptr<Mutator> fold(const Data& config, const Tensors& tensors) const override {
    return std::make_unique<Fold>(config, tensors);
  }
  std::optional<KnownKeys> known_keys() const override { return lora_keys(); }
};

}  // namespace

SHARDWRIGHT_PLUGIN("lora", registry) {
  registry.add_layer<LowRank>("lora", {});
  registry.add<Lora>("lora");
}
