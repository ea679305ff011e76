// LoRA: the mutators that attach an adapter or fold it in, and the layer that runs one beside its base.
#include <set>
#include <shardwright/plugin.hpp>

#include "../ops/vector_math.hpp"
#include "lora_file.hpp"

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

  /// Changing a tensor that two modules share would change both.
  void require_untied(const Parameter& parameter) const {
    if (!tied_.contains(&parameter)) return;
    throw Error("cannot fold the adapter into " + parameter.name,
                {.cause = "two modules share that tensor, and the adapter treats them apart",
                 .works = "run it beside the model, or untie them first"});
  }

 private:
  NodePtr visit_module(const std::string& /*path*/, const ModulePtr& root) override {
    std::set<const Node*> seen;
    find_ties(*root, seen);
    for (const auto& [path, change] : changes_to(*root, config_, tensors_)) {
      Module& module = *root->find_as<Module>(path);
      for (const auto& [name, tensor] : change.replaced) {
        const auto old = module.find_as<Parameter>(name);
        require_shape(*tensor, old ? old->shape() : Shape{-1}, join_path(path, name));
        tensor->dims = old->dims;
        replace(*old, *tensor);
        module.set(name, tensor);
      }
      if (!change.update.a) continue;
      const auto weight = module.find_as<Parameter>("weight");
      const std::size_t out_dim = out_dim_of(module, change.update);
      const Shape shape = weight && weight->dims.size() == 2 ? weight->shape() : Shape{-1, -1};
      const std::int64_t rank = change.update.a->dims[0].size;
      require_shape(*change.update.a, {rank, shape[1 - out_dim]}, path);
      require_shape(*change.update.b, {shape[out_dim], rank}, path);
      update(module, *weight, change.update, out_dim);
    }
    return root;
  }

  void find_ties(const Branch& branch, std::set<const Node*>& seen) {
    for (const Branch::Child& child : branch.children()) {
      if (!seen.insert(child.node.get()).second) tied_.insert(child.node.get());
      if (const auto* below = dynamic_cast<const Branch*>(child.node.get())) find_ties(*below, seen);
    }
  }

  std::size_t out_dim_of(const Module& module, const Update& update) const {
    if (update.is_lookup) return 1;
    if (!module.roles.contains("weight")) return config_.flag("fan_in_fan_out") ? 1 : 0;
    return module.roles.at("weight").dims == std::vector<std::string>{"in", "out"} ? 1 : 0;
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
  std::set<const Node*> tied_;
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
  }

  void require_plain(const Parameter& weight) const {
    require_untied(weight);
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
};

}  // namespace

SHARDWRIGHT_PLUGIN("lora", registry) {
  registry.add_layer<LowRank>("lora", {});
  registry.add<Lora>("lora");
}
