#include "model/encoder.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>
#include <utility>

#include "model/reading.hpp"
#include "model/tree.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

constexpr std::size_t max_shared_packings = 256;
constexpr std::int64_t max_listed_values = 8;
constexpr const char* moving_whole =
    "a plain `merge`, or `split --family none` over pp or fsdp, which need no knowledge of the packing";

std::string method_in(const Registry& registry, const Data& config) {
  const Data& method = config[config_key(registry, "method")];
  return method.is_text() ? lower(method.as_text()) : "";
}

std::optional<KnownKeys> keys_known_to(const Registry& registry, const std::string& method) {
  if (!contains(registry.names<Encoding>(), method)) return std::nullopt;
  return call_plugin<Encoding>(registry, method, [](const Encoding& encoding) { return encoding.known_keys(); });
}

std::vector<std::string> files_of(const Registry& registry, const std::string& method) {
  return call_plugin<Encoding>(registry, method, [](const Encoding& encoding) { return encoding.files(); });
}

TensorHeader header_of(const Parameter& parameter) { return {parameter.name, parameter.dtype, parameter.shape()}; }

TensorHeader header_with_values(const Parameter& parameter) {
  TensorHeader header = header_of(parameter);
  const bool is_integer = header.dtype == DType::i64 || header.dtype == DType::i32;
  if (!is_integer || header.shape.size() != 1 || header.shape[0] > max_listed_values || !parameter.source)
    return header;
  std::vector<std::byte> bytes(static_cast<std::size_t>(bytes_of(header.dtype, header.shape[0])));
  try {
    if (!bytes.empty()) parameter.source->read(whole(header.shape), bytes);
  } catch (const Error&) {
    // A checkpoint with a file missing can still be described. Whatever reads the weight meets this error again.
    return header;
  }
  for (std::int64_t i = 0; i < header.shape[0]; ++i) {
    const double value = number_at(header.dtype, bytes.data(), i).value_or(0);
    header.values.push_back(static_cast<std::int64_t>(std::clamp(value, -0x1p53, 0x1p53)));
  }
  return header;
}

std::shared_ptr<Parameter> parameter_for(const TensorHeader& header) {
  auto parameter = std::make_shared<Parameter>();
  parameter->name = header.name;
  parameter->dtype = header.dtype;
  parameter->dims.reserve(header.shape.size());
  for (const std::int64_t size : header.shape) parameter->dims.push_back({size});
  return parameter;
}

std::shared_ptr<const Scheme> scheme_for(const Registry& registry, const Data& config) {
  const std::string method = method_in(registry, config);
  const std::string key = config_key(registry, "quantisation");
  if (!contains(registry.names<Encoding>(), method)) {
    throw Error(method.empty() ? fmt::format("the {} has no `{}`", key, config_key(registry, "method"))
                               : fmt::format("no loaded plugin has the encoding `{}`", method),
                {.where = config.origin(),
                 .cause = "the weights are quantised, and their scales would not follow them",
                 .works = fmt::format("weights in one of {}; or {}", join(registry.names<Encoding>()), moving_whole)});
  }
  if (const auto known = keys_known_to(registry, method)) known->require(config, moving_whole);
  return std::make_shared<const Scheme>(
      Scheme{registry.get<Encoding>(method), config, credit<Encoding>(registry, method), method, key});
}

/// Scales come in any float type.
std::shared_ptr<Parameter> take(StoredParameters& stored, const TensorHeader& expected, const Scheme& scheme) {
  auto found = stored.extract(expected.name);
  std::string cause;
  if (!found) {
    cause = fmt::format("a tensor is missing: {}", expected.name);
  } else if (const TensorHeader header = header_of(*found.mapped());
             header.shape != expected.shape ||
             (header.dtype != expected.dtype && !(is_convertible(header.dtype) && is_convertible(expected.dtype)))) {
    cause = fmt::format("{} is {} {}, not {} {}", header.name, name_of(header.dtype), bracketed(header.shape),
                        name_of(expected.dtype), bracketed(expected.shape));
  }
  if (cause.empty()) return std::move(found.mapped());
  throw Error(
      "the checkpoint does not match its " + scheme.key,
      {.where = scheme.config.origin(), .cause = cause, .works = "the config.json that belongs to these weights"});
}

void require_sound(const Packing::Tensor& tensor, const Shape& weight) {
  const auto fits = [&](const PackedDim& along) {
    return along.dim >= PackedDim::nothing && along.dim < std::ssize(weight) && along.elements > 0 && along.stored > 0;
  };
  if (tensor.dims.size() != tensor.header.shape.size() || !std::ranges::all_of(tensor.dims, fits))
    throw Error(fmt::format("the encoding does not say how each dim of {} runs along its weight", tensor.header.name));
}

/// As the only tensor of a packing, it is passed over by casts and cuts.
std::shared_ptr<Parameter> carried_whole(const std::shared_ptr<Parameter>& scales,
                                         const std::shared_ptr<const Scheme>& scheme) {
  const auto encoded = std::make_shared<Encoded>();
  encoded->scheme = scheme;
  encoded->packing =
      std::make_shared<const Packing>(Packing{{{header_of(*scales), std::vector<PackedDim>(scales->dims.size())}}});
  encoded->tensors = {scales};
  encoded->shape = scales->shape();
  encoded->is_for_activations = true;
  auto carrier = parameter_for(header_of(*scales));
  carrier->encoded = encoded;
  carrier->source = encoded;
  return carrier;
}

std::string first_holding(Encoding::Holds wanted, const Registry& registry, const StoredParameters& stored) {
  for (const std::string& method : registry.names<Encoding>()) {
    const auto found = call_plugin<Encoding>(registry, method, [&](const Encoding& encoding) {
      return std::ranges::find_if(
          stored, [&](const auto& entry) { return encoding.holds(header_of(*entry.second)) == wanted; });
    });
    if (found != stored.end()) return found->first;
  }
  return {};
}

/// An empty module takes the place of each.
void remove_activation_scales(Branch& branch) {
  for (const auto& [name, node] : std::vector(branch.children())) {
    const auto* parameter = node_as<Parameter>(*node);
    if (parameter != nullptr && parameter->encoded && parameter->encoded->is_for_activations)
      branch.set(name, std::make_shared<Module>());
    if (auto* below = node_as<Branch>(*node)) remove_activation_scales(*below);
  }
}

}  // namespace

Encoder::Encoder(const Registry& registry, const Data& config) : scheme_(scheme_for(registry, config)) {}

template <class Call>
auto Encoder::ask(const std::string& about, Call call) const {
  try {
    return call(scheme_->encoding, scheme_->config);
  } catch (...) {
    throw Error(fmt::format("cannot read {} ({}): {}", about, scheme_->credit, current_failure()));
  }
}

void Encoder::encode(Parameter& weight, const Shape& shape, Packing packing, StoredParameters* stored) {
  const auto encoded = std::make_shared<Encoded>();
  encoded->tensors.reserve(packing.tensors.size());
  for (Packing::Tensor& tensor : packing.tensors) {
    require_sound(tensor, shape);
    encoded->tensors.push_back(stored != nullptr ? take(*stored, tensor.header, *scheme_)
                                                 : parameter_for(tensor.header));
    tensor.header.name.clear();
  }
  const auto known = std::ranges::find_if(packings_, [&](const auto& other) { return *other == packing; });
  encoded->packing = known != packings_.end() ? *known : std::make_shared<const Packing>(std::move(packing));
  if (known == packings_.end() && packings_.size() < max_shared_packings) packings_.push_back(encoded->packing);
  encoded->scheme = scheme_;
  encoded->shape = shape;
  weight.dtype = DType::f32;
  weight.encoded = encoded;
  if (stored != nullptr) weight.source = encoded;
}

void Encoder::gather(StoredParameters& stored) {
  std::vector<TensorHeader> weights;
  for (const auto& entry : stored) {
    auto weight = ask(entry.first, [&](const Encoding& encoding, const Data& config) {
      return encoding.weight_in(header_of(*entry.second), config);
    });
    if (weight) weights.push_back(std::move(*weight));
  }
  const Encoding::Find find = [&](const std::string& name) {
    return stored.contains(name) ? std::optional(header_with_values(*stored.at(name))) : std::nullopt;
  };
  for (const TensorHeader& header : weights) {
    auto packing = ask(header.name, [&](const Encoding& encoding, const Data& config) {
      return encoding.packing(header, config, find);
    });
    if (!packing) continue;
    const Shape shape = packing->shape.empty() ? header.shape : packing->shape;
    const std::shared_ptr<Parameter> weight = parameter_for({header.name, header.dtype, shape});
    encode(*weight, shape, std::move(*packing), &stored);
    if (!stored.emplace(header.name, weight).second)
      throw Error(fmt::format("{} is stored both plain and quantised", header.name));
  }
  settle_leftovers(stored);
}

void Encoder::settle_leftovers(StoredParameters& stored) {
  std::vector<std::string> unused;
  for (auto& [name, parameter] : stored) {
    if (parameter->encoded) continue;
    const TensorHeader header = header_of(*parameter);
    const auto holds =
        ask(name, [&](const Encoding& encoding, const Data& /*config*/) { return encoding.holds(header); });
    if (holds == Encoding::Holds::activation_scales) {
      parameter = carried_whole(parameter, scheme_);
    } else if (holds != Encoding::Holds::nothing) {
      unused.push_back(name);
    }
  }
  if (unused.empty()) return;
  throw Error(fmt::format("the {} does not explain {}", scheme_->key, some_of(fold_numbered(unused))),
              {.where = scheme_->config.origin(),
               .cause = fmt::format("that is a quantiser's tensor, and the {}, has no use for it", scheme_->credit),
               .works = moving_whole});
}

void Encoder::choose(Parameter& weight, const std::vector<std::string>& dims) {
  TensorHeader header = header_of(weight);
  const auto packing_of = [&](const Encoding& encoding, const Data& config) {
    return encoding.packing(header, config, {});
  };
  auto packing = ask(header.name, packing_of);
  if (packing && !packing->dims.empty() && packing->dims != dims) {
    std::ranges::reverse(header.shape);
    std::ranges::reverse(weight.dims);
    packing = ask(header.name, packing_of);
  }
  if (packing) encode(weight, header.shape, std::move(*packing), nullptr);
  orient(weight, dims);
}

void Encoder::choose(const Module& root) {
  const auto choose_in = [&](const Module& module) {
    for (const auto& [role, declared] : module.roles) {
      if (!contains(declared.dims, "in") || !contains(declared.dims, "out")) continue;
      if (const auto weight = module.find_as<Parameter>(declared.path); weight && !weight->encoded)
        choose(*weight, declared.dims);
    }
  };
  for_each_block(root, [&](const Module& block) { for_each_node<Module>(block, choose_in); });
}

std::vector<std::string> dequantise(Module& root) {
  remove_activation_scales(root);
  std::vector<std::string> names;
  for_each_node<Parameter>(root, [&](Parameter& weight) {
    if (std::exchange(weight.encoded, nullptr)) names.push_back(weight.name);
  });
  return names;
}

Data without_keys(const Registry& registry, const Data& config, const std::vector<std::string>& allowed) {
  const auto known =
      allowed.empty() || !config.is_table() ? std::nullopt : keys_known_to(registry, method_in(registry, config));
  return known ? known->without(config, allowed) : config;
}

std::vector<std::string> quantisation_files(const Registry& registry) {
  std::set<std::string> files;
  for (const std::string& method : registry.names<Encoding>()) {
    for (std::string& file : files_of(registry, method)) files.insert(std::move(file));
  }
  return {files.begin(), files.end()};
}

Data quantisation_from(const Registry& registry, const std::function<Data(const std::string& file)>& read_json,
                       const Data& own) {
  for (const std::string& method : registry.names<Encoding>()) {
    for (const std::string& name : files_of(registry, method)) {
      const Data file = read_json(name);
      if (!file.is_table()) continue;
      Data config = call_plugin<Encoding>(registry, method, [&](const Encoding& one) { return one.config_from(file); });
      if (const std::string key = config_key(registry, "method"); !config.has(key)) config.set(key, method);
      if (own.is_null()) return config;
      const std::string own_method = own.is_table() ? method_in(registry, own) : "";
      if (!own.is_table() || (!own_method.empty() && own_method != method_in(registry, config))) continue;
      Data filled = own;
      for (const auto& [key, value] : config.as_table()) {
        if (!own.has(key)) filled.set(key, value);
      }
      return filled;
    }
  }
  return own;
}

std::string packed_tensor_in(const Registry& registry, const StoredParameters& stored) {
  return first_holding(Encoding::Holds::values, registry, stored);
}

bool has_weight_scales(const Registry& registry, const StoredParameters& stored) {
  return !first_holding(Encoding::Holds::weight_scales, registry, stored).empty();
}

}  // namespace shardwright
