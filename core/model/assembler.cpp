#include "model/assembler.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "model/encoded.hpp"
#include "model/tree.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

constexpr std::size_t max_problems = 2000;
/// Enough to meet each kind of block in a hybrid.
constexpr std::int64_t abridged_blocks = 8;
constexpr int max_depth = 32;
constexpr std::int64_t max_layers = 1'000'000;

bool has_below(const StoredParameters& parameters, const std::string& path) {
  const auto first = parameters.lower_bound(path + ".");
  return first != parameters.end() && first->first.starts_with(path + ".");
}

}  // namespace

std::string first_stored(const Data& names, const std::function<bool(const std::string&)>& is_stored) {
  if (names.is_text()) return names.as_text();
  const std::vector<std::string> all = names.as_texts();
  if (all.empty()) throw Error("the list of names is empty", {.where = names.origin()});
  const auto found = std::ranges::find_if(all, is_stored);
  return found == all.end() ? all.front() : *found;
}

class Assembler::Declarer final : public Declaration {
 public:
  Declarer(Assembler& assembler, Module& module, const std::string& path, Dims dims, const std::string& where,
           const std::vector<std::string>& left_out)
      : assembler_(assembler),
        module_(module),
        path_(path),
        dims_(std::move(dims)),
        where_(where),
        left_out_(left_out) {}

  void dim(const std::string& name, Dim dim) override { dims_.insert_or_assign(name, std::move(dim)); }

  void parameter(const std::string& role, const std::vector<std::string>& names) override {
    if (contains(left_out_, role)) return;
    const std::string name = name_of(role);
    std::shared_ptr<Parameter> parameter = assembler_.claim(path_, name);
    if (parameter) orient(*parameter, names);
    const Shape stored = parameter ? parameter->shape() : Shape{};
    std::vector<Dim> dims;
    dims.reserve(names.size());
    for (std::size_t d = 0; d < names.size(); ++d) {
      dims.push_back(dim_named(names[d], stored.size() == names.size() ? std::optional(stored[d]) : std::nullopt));
    }
    add(role, name, assembler_.bind(std::move(parameter), join_path(path_, name), std::move(dims), names), names);
  }

  void keep_precision(const std::string& role) override {
    if (contains(left_out_, role)) return;
    const auto parameter = std::dynamic_pointer_cast<Parameter>(module_.by_role(role));
    if (!parameter) throw Error(fmt::format("it declares no parameter `{}`", role));
    parameter->keeps_precision = true;
  }

  void child(const std::string& role, const std::string& kind, Data attributes, Dims dims) override {
    if (contains(left_out_, role)) return;
    const std::string name = name_of(role);
    add(role, name,
        assembler_.build(join_path(path_, name), meant_by(kind), std::move(attributes), std::move(dims), where_));
  }

  void stack(const std::string& role, const std::string& dim, const std::string& kind, Data attributes) override {
    const std::int64_t copies = dim_named(dim, std::nullopt).size;
    if (copies < 1) throw Error(fmt::format("the size of `{}` is not given", dim));
    module_.roles[role] = {"0", {dim}, copies};
    const std::string each = meant_by(kind);
    assembler_.repeat_member(path_, copies, [&](std::int64_t i) {
      module_.append(assembler_.build(join_path(path_, std::to_string(i)), each, attributes, {}, where_));
    });
  }

  void state(const std::string& role, const std::vector<std::string>& names) override {
    if (names.empty()) throw Error(fmt::format("the state `{}` has no dims", role));
    const auto state = std::make_shared<Effect>("state");
    for (const std::string& name : names) {
      if (!dims_.contains(name) && !module_.attributes.has(name))
        throw Error(fmt::format("the size of `{}` is not given", name));
      state->dims.push_back(dim_named(name, std::nullopt));
    }
    add(role, name_of(role), state, names);
  }

  void effect(const std::string& role, const std::string& kind) override {
    add(role, name_of(role), std::make_shared<Effect>(kind));
  }

 private:
  std::string meant_by(const std::string& kind) const { return assembler_.meant_by(kind, module_.kind); }

  std::string name_of(const std::string& role) const {
    if (const std::size_t mark = role.find('#'); mark != std::string::npos) {
      const std::string stem = role.substr(0, mark);
      std::string name = module_.attributes["names"].text(stem, stem + "_*");
      const std::size_t star = name.find('*');
      if (star == std::string::npos) throw Error(fmt::format("the name of `{}` needs a * for its number", stem));
      return name.replace(star, 1, role.substr(mark + 1));
    }
    const Data& names = module_.attributes["names"][role];
    if (names.is_null()) return role;
    return first_stored(names, [&](const std::string& name) { return assembler_.stores(join_path(path_, name)); });
  }

  void add(const std::string& role, const std::string& name, NodePtr node, std::vector<std::string> dims = {}) {
    module_.roles[role] = {name, std::move(dims)};
    // A pattern cannot list children whose number varies, so `part#0`, `part#1` and so on take the mode of `part`.
    if (const std::size_t mark = role.find('#'); mark != std::string::npos)
      module_.roles[role].like = role.substr(0, mark);
    insert(module_, name, std::move(node));
  }

  Dim dim_named(const std::string& name, std::optional<std::int64_t> stored) {
    if (dims_.contains(name)) return dims_.at(name);
    if (module_.attributes.has(name)) return dims_[name] = {module_.attributes[name].as_count()};
    if (stored) return dims_[name] = {*stored};
    // With weights, the tensor is missing or has other dims, and that is the problem to report.
    if (assembler_.has_weights_) return {};
    throw Error(fmt::format("the size of `{}` is not given", name));
  }

  Assembler& assembler_;
  Module& module_;
  const std::string& path_;
  Dims dims_;
  const std::string& where_;
  const std::vector<std::string>& left_out_;
};

Assembler::Assembler(const Registry& registry, StoredParameters stored, DType dtype, StackSizes alike)
    : registry_(registry),
      unclaimed_(std::move(stored)),
      has_weights_(!unclaimed_.empty()),
      dtype_(dtype),
      alike_(std::move(alike)) {}

std::shared_ptr<Module> Assembler::build(const std::string& path, const std::string& kind, Data attributes, Dims dims,
                                         const std::string& where, const std::vector<std::string>& left_out) {
  const auto& layer = registry_.get<Layer>(kind, where);
  if (depth_ == max_depth) throw Error(fmt::format("layers nest deeper than {} levels", max_depth));
  count_layer(where);
  auto module = std::make_shared<Module>(kind);
  module->attributes = std::move(attributes);
  Declarer declarer(*this, *module, path, std::move(dims), where, left_out);
  ++depth_;
  try {
    layer.declare(module->attributes, declarer);
  } catch (...) {
    --depth_;
    throw cannot_build(path, kind, where);
  }
  --depth_;
  return module;
}

Declared Assembler::declared(const std::string& path, const std::string& kind, const Data& attributes,
                             const std::string& where) const {
  const auto& layer = registry_.get<Layer>(kind, where);
  Declared holds;
  try {
    layer.declare(attributes, holds);
  } catch (...) {
    throw cannot_build(path, kind, where);
  }
  for (auto& child : holds.children) child.second.kind = meant_by(child.second.kind, kind);
  return holds;
}

std::string Assembler::meant_by(const std::string& kind, const std::string& parent) const {
  const std::string shipped = registry_.shipped_name<Layer>(kind);
  return shipped != kind && registry_.is_shipped<Layer>(parent) ? shipped : kind;
}

Error Assembler::cannot_build(const std::string& path, const std::string& kind, const std::string& where) const {
  return Error(fmt::format("cannot build {} ({}): {}", path, credit<Layer>(registry_, kind), current_failure()),
               {.where = depth_ == 0 ? where : ""});
}

std::shared_ptr<Parameter> Assembler::parameter(const std::string& path, const std::string& name, const Shape& shape) {
  std::vector<Dim> dims;
  std::vector<std::string> sizes;
  for (const std::int64_t size : shape) {
    dims.push_back({size});
    sizes.push_back(std::to_string(size));
  }
  return bind(claim(path, name), join_path(path, name), std::move(dims), sizes);
}

std::shared_ptr<Parameter> Assembler::bind(std::shared_ptr<Parameter> stored, const std::string& path,
                                           std::vector<Dim> dims, const std::vector<std::string>& names) {
  const std::optional<Shape> found = stored ? std::optional(stored->shape()) : std::nullopt;
  std::shared_ptr<Parameter> parameter = stored ? std::move(stored) : std::make_shared<Parameter>();
  if (!found) {
    if (has_weights_) missing_.push_back(path);
    claimed_.emplace(path, parameter);
    parameter->name = path;
    parameter->dtype = dtype_;
  }
  parameter->dims = std::move(dims);
  const Shape declared = parameter->shape();
  if (found && *found != declared) {
    const std::string wanted =
        found->size() == declared.size() ? bracketed(declared) : fmt::format("[{}]", join(names));
    misshapen_.push_back(fmt::format("{} has the shape {}, not {}", parameter->name, bracketed(*found), wanted));
  }
  bytes_of(DType::f64, count(declared));  // Throws if a config claims sizes that overflow.
  return parameter;
}

void Assembler::repeat(std::int64_t copies, const std::function<void(std::int64_t)>& build_one) {
  const std::size_t level = repeats_.size();
  repeats_.emplace_back();
  if (is_abridged_) copies = std::min(copies, level == 0 ? abridged_blocks : 1);
  // With so many problems, building on would only waste time and memory.
  for (std::int64_t i = 0; i < copies && missing_.size() + misshapen_.size() <= max_problems; ++i) {
    repeats_[level] = {layers_, copies - 1 - i};
    build_one(i);
  }
  repeats_.resize(level);
}

void Assembler::repeat_member(const std::string& path, std::int64_t copies,
                              const std::function<void(std::int64_t)>& build_one) {
  const auto alike = alike_.find(path);
  if (alike == alike_.end() || alike->second != copies) return repeat(copies, build_one);
  const std::int64_t before = layers_;
  repeat(1, build_one);
  layers_ += (layers_ - before) * (copies - 1) - 1;
  count_layer({});
}

void Assembler::count_layer(const std::string& where) {
  ++layers_;
  auto foreseen = static_cast<double>(layers_);
  for (auto level = repeats_.rbegin(); level != repeats_.rend(); ++level)
    foreseen += (foreseen - static_cast<double>(level->layers_before)) * static_cast<double>(level->copies_to_come);
  if (foreseen > max_layers)
    throw Error(fmt::format("the model has more than {} layers", with_commas(max_layers)),
                {.where = depth_ == 0 ? where : ""});
}

void Assembler::tie(const std::string& a, const std::string& b) {
  share(a, b);
  share(b, a);
}

void Assembler::share(const std::string& path, const std::string& owner) { ties_.emplace(path, owner); }

std::shared_ptr<Parameter> Assembler::claim(const std::string& module, const std::string& name) {
  std::vector<std::string> names{join_path(module, name)};
  for (auto [tie, end] = ties_.equal_range(names.front()); tie != end; ++tie) names.push_back(tie->second);
  for (auto [tie, end] = ties_.equal_range(module); tie != end; ++tie) names.push_back(join_path(tie->second, name));
  for (const std::string& stored : names) {
    auto taken = unclaimed_.extract(stored);
    const auto found = taken ? claimed_.insert(std::move(taken)).position : claimed_.find(stored);
    if (found == claimed_.end()) continue;
    return &stored == &names.front() ? found->second : claimed_[names.front()] = found->second;
  }
  return nullptr;
}

bool Assembler::stores_below(const std::string& path) const { return has_below(unclaimed_, path); }

bool Assembler::stores(const std::string& path) const {
  return has_weights_ &&
         (unclaimed_.contains(path) || claimed_.contains(path) || stores_below(path) || has_below(claimed_, path));
}

Data Assembler::shape_at(const std::string& path) const {
  const auto found = unclaimed_.find(path);
  return found == unclaimed_.end() ? Data() : Data(found->second->shape());
}

Assembler Assembler::below(const std::string& path) const {
  StoredParameters copies;
  for (auto entry = unclaimed_.lower_bound(path + ".");
       entry != unclaimed_.end() && entry->first.starts_with(path + "."); ++entry) {
    copies[entry->first] = std::make_shared<Parameter>(*entry->second);
  }
  return {registry_, std::move(copies), dtype_, alike_};
}

void Assembler::report(const std::string& expected_by, const std::string& works) const {
  std::vector<std::string> causes;
  if (!missing_.empty()) {
    causes.push_back(fmt::format("{} missing: {}", missing_.size() == 1 ? "a tensor is" : "tensors are",
                                 some_of(missing_.size() <= 4 ? missing_ : fold_numbered(missing_), 6)));
  }
  for (std::size_t i = 0; i < std::min<std::size_t>(misshapen_.size(), 4); ++i) causes.push_back(misshapen_[i]);
  if (misshapen_.size() > 4) causes.push_back(fmt::format("and {} more shapes disagree", misshapen_.size() - 4));
  if (!causes.empty())
    throw Error(fmt::format("the checkpoint does not match {}", expected_by),
                {.cause = join(causes, "\n         "), .works = works});
}

}  // namespace shardwright
