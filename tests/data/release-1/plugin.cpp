// A stranger's plugin that implements every interface. The job files beside it use it.
#include <algorithm>
#include <shardwright/adapter.hpp>
#include <shardwright/encoding.hpp>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/runtime.hpp>
#include <shardwright/schedule.hpp>

namespace {
using namespace shardwright;
namespace fs = std::filesystem;

class Twice final : public Op {
 public:
  Twice() : Op("... -> ...") {}

  void compute(const Kernel& kernel) const override {
    const std::span<float> in = kernel.inputs[0].floats();
    kernel.parallel(std::ssize(in), [&](Range part) {
      for (std::int64_t i = part.begin; i < part.end; ++i) kernel.outputs[0].floats()[i] = 2 * in[i];
    });
  }

  Cost cost(const Kernel& kernel) const override { return {.elements = Op::cost(kernel).elements, .kept = {0}}; }
};

/// A layer norm's place in the model: x × weight × 2.
class Gain final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"hidden"}; }
  void declare(const Data& /*attributes*/, Declaration& holds) const override { holds.parameter("weight", {"hidden"}); }
  Value forward(Graph& graph, Value input) const override {
    return graph.op("twice", {graph.op("multiply", {input, graph.parameter("weight")})});
  }
};

class Negated final : public Source {
 public:
  explicit Negated(std::shared_ptr<const Source> inner) : inner_(std::move(inner)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    inner_->read(region, out);
    for (float& value : std::span(reinterpret_cast<float*>(out.data()), out.size() / sizeof(float))) value = -value;
  }

  std::vector<std::string> remarks() const override { return {"negated"}; }

 private:
  std::shared_ptr<const Source> inner_;
};

class Negate final : public Mutator {
 public:
  explicit Negate(const Data& options) : match_(options.text("match")) {}

 private:
  NodePtr visit_parameter(const std::string& path, const std::shared_ptr<Parameter>& node) override {
    if (!path_matches(match_, path)) return node;
    auto changed = std::make_shared<Parameter>(*node);
    changed->source = std::make_shared<Negated>(node->source);
    return changed;
  }

  std::string match_;
};

/// Negates what its config names.
class Negation final : public Adapter {
 public:
  std::unique_ptr<Mutator> attach(const Data& config, const Tensors& tensors) const override {
    return fold(config, tensors);
  }
  std::unique_ptr<Mutator> fold(const Data& config, const Tensors& /*tensors*/) const override {
    return std::make_unique<Negate>(config);
  }
};

/// A matrix as bytes that count halves.
class Halves final : public Encoding {
 public:
  std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& /*config*/) const override {
    if (!stored.name.ends_with("_halves")) return std::nullopt;
    return TensorHeader{stored.name.substr(0, stored.name.rfind('_')), DType::f32, stored.shape};
  }

  std::optional<Packing> packing(const TensorHeader& weight, const Data& /*config*/,
                                 const Find& /*stored*/) const override {
    return Packing{{{{weight.name + "_halves", DType::u8, weight.shape}, {{0}, {1}}}}};
  }

  void decode(const Packing& /*packing*/, const Data& /*config*/, const std::vector<Array>& packed,
              const Array& weight) const override {
    std::ranges::transform(packed[0].bytes(), weight.floats().begin(),
                           [](std::byte halves) { return static_cast<float>(halves) / 2; });
  }
};

/// Whole f32 tensors end to end, and a list of their shapes.
class Raw final : public Format {
 public:
  int recognise(const fs::path& path) const override { return fs::exists(path / "raw.json") ? 2 : 0; }

  Checkpoint read(const fs::path& path) const override {
    Checkpoint checkpoint;
    checkpoint.folder = path;
    const Data shapes = read_json_file(path / "raw.json");
    for (const auto& [name, shape] : shapes.as_table()) add(name, shape.as_ints(), checkpoint);
    return checkpoint;
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    for (const PlannedTensor& tensor : plan.tensors) add(tensor.name, tensor.shape, output);
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    Data shapes;
    for (const StoredTensor& tensor : output.tensors) shapes.set(tensor.name, tensor.shape);
    emit("raw.json", 0, shapes.json());
  }

 private:
  static void add(const std::string& name, const Shape& shape, Checkpoint& checkpoint) {
    if (checkpoint.files.empty()) checkpoint.files.push_back({"weights.raw"});
    std::int64_t& size = checkpoint.files[0].size_bytes;
    checkpoint.tensors.push_back({name, DType::f32, shape, {{whole(shape), 0, size}}});
    size += bytes_of(DType::f32, count(shape));
  }
};

class OneAtATime final : public Schedule {
 public:
  std::int64_t fixed_chunks() const override { return 1; }

  std::vector<Task> order(const PipelineShape& shape, std::int64_t stage) const override {
    std::vector<Task> tasks;
    for (std::int64_t batch = 0; batch < shape.micro_batches; ++batch)
      tasks.insert(tasks.end(), {{Pass::forward, stage, batch}, {Pass::backward, stage, batch}});
    return tasks;
  }
};

class Alone final : public Runtime {
 public:
  Readiness readiness() const override { return Readiness::on_request; }
  std::unique_ptr<World> join() const override { return std::make_unique<Self>(); }

 private:
  struct Self final : World {
    std::size_t processes() const override { return 1; }
    std::size_t process() const override { return 0; }
    std::vector<std::string> exchange(std::vector<std::string> outgoing) override { return outgoing; }
  };
};

}  // namespace

SHARDWRIGHT_PLUGIN("release_1", registry) {
  registry.add<Twice>("twice");
  registry.add_layer<Gain>("gain", {"weight"})
      .pattern("tp1d", "col", {{"weight", cut("hidden")}})
      .default_mode("tp1d", "replicate");
  registry.add_mutator<Negate>("negate");
  registry.add<Negation>("negation");
  registry.add<Halves>("halves");
  registry.add<Raw>("raw");
  registry.add<OneAtATime>("one_at_a_time");
  registry.add<Alone>("alone");
}
