#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/model.hpp>
#include <shardwright/tables.hpp>
#include <unordered_set>

#include "model/encoded.hpp"
#include "model/steps.hpp"
#include "model/tree.hpp"
#include "registry/blame.hpp"
#include "transfer/read_plan.hpp"

namespace shardwright {
namespace {

/// A mutator's source that does not say what it will read is taken to read the same region of the one it replaced.
class PresumedSource final : public Source {
 public:
  PresumedSource(std::shared_ptr<const Source> own, std::shared_ptr<const Source> replaced)
      : own_(std::move(own)), replaced_(std::move(replaced)) {}

  void read(const Region& region, std::span<std::byte> out) const override { own_->read(region, out); }
  std::vector<std::string> remarks() const override { return own_->remarks(); }

  void expect(const Region& region, ReadPlan& plan) const override {
    const std::int64_t before = plan.size_bytes();
    own_->expect(region, plan);
    if (plan.size_bytes() == before) replaced_->expect(region, plan);
  }

 private:
  std::shared_ptr<const Source> own_;
  std::shared_ptr<const Source> replaced_;
};

/// A model's sources before a mutator has run.
class FormerSources {
 public:
  explicit FormerSources(const Module& root) {
    for_each_node<Parameter>(root, [&](const Parameter& one) {
      if (one.source && all_.insert(one.source).second) by_name_[one.name] = {one.shape(), one.source};
    });
  }

  void presume_reads(const Module& root) {
    for_each_node<Parameter>(root, [&](Parameter& one) {
      const auto former = by_name_.find(one.name);
      if (!one.source || one.encoded || all_.contains(one.source) || former == by_name_.end()) return;
      if (former->second.first != one.shape()) return;
      one.source = *all_.insert(std::make_shared<PresumedSource>(one.source, former->second.second)).first;
    });
  }

 private:
  std::unordered_set<std::shared_ptr<const Source>> all_;
  std::map<std::string, std::pair<Shape, std::shared_ptr<const Source>>> by_name_;
};

}  // namespace

Shape ModelInput::shape_for(std::int64_t batch_size, std::int64_t length) const {
  Shape sizes = shape;
  for (std::int64_t& size : sizes) size = size == batch ? batch_size : size == sequence ? length : size;
  return sizes;
}

void require_steps(const Model& model) {
  if (model.root->steps) return;
  throw Error("the model cannot be run",
              {.cause = "no family says what it computes", .works = "--family NAME, or a family file of your own"});
}

void mutate(Model& model, const Registry& registry, const Data& mutators) {
  for (const Data& entry : mutators.as_list()) {
    const Data& name = entry.at("name");
    const Data options = without(entry, {"name"});
    registry.get<MutatorFactory>(name.as_text(), name.origin());
    std::optional<FormerSources> former;
    if (!Ledger::of(registry).is_builtin(MutatorFactory::category, name.as_text())) former.emplace(*model.root);
    const NodePtr root = call_plugin<MutatorFactory>(
        registry, name.as_text(), [&](const auto& factory) { return factory.create(options)->apply("", model.root); });
    model.root = std::dynamic_pointer_cast<Module>(root);
    if (!model.root)
      throw Error(fmt::format("the mutator `{}` replaced the model with something that is no module", name.as_text()));
    if (former) former->presume_reads(*model.root);
  }
  walk("", *model.root, [](const std::string& path, const NodePtr& node) {
    auto* parameter = node_as<Parameter>(*node);
    if (parameter == nullptr) return true;
    if (parameter->name.empty()) parameter->name = path;
    if (parameter->encoded && parameter->source && parameter->source != parameter->encoded) {
      throw Error(fmt::format("a mutator changed {}, which is quantised", parameter->name),
                  {.works = "--dequantise, or a `match` that leaves it out"});
    }
    return true;
  });
}

std::vector<std::string> blocks_of(const Model& model) {
  std::vector<std::string> blocks;
  walk("", *model.root, [&](const std::string& path, const NodePtr& node) {
    const auto* module = node_as<Module>(*node);
    if (module != nullptr && module->is_block) blocks.push_back(path);
    return module == nullptr || !module->is_block;
  });
  return blocks;
}

std::vector<std::shared_ptr<const Parameter>> tensors_of(const Model& model) {
  std::vector<std::shared_ptr<const Parameter>> tensors;
  std::unordered_set<const Parameter*> seen;
  const auto add = [&](std::shared_ptr<const Parameter> tensor) {
    if (seen.insert(tensor.get()).second) tensors.push_back(std::move(tensor));
  };
  walk("", *model.root, [&](const std::string& /*path*/, const NodePtr& node) {
    const auto* parameter = node_as<Parameter>(*node);
    if (parameter == nullptr || model.borrowed.contains(parameter->name)) return true;
    if (!parameter->encoded) {
      add({node, parameter});
    } else {
      for (const auto& packed : parameter->encoded->tensors) add(packed);
    }
    return true;
  });
  return tensors;
}

}  // namespace shardwright
