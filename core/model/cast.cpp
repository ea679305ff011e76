#include "model/cast.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>
#include <utility>

#include "base/buffer.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

class CastSource final : public Source {
 public:
  CastSource(const Parameter& parameter, DType to)
      : inner_(parameter.source), name_(parameter.name), from_(parameter.dtype), to_(to) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    Buffer buffer;
    const std::int64_t size = bytes_of(from_, count(region));
    const std::span<std::byte> stored =
        size <= std::ssize(out) ? out.last(static_cast<std::size_t>(size)) : buffer.take(size);
    inner_->read(region, stored);
    if (convert(from_, stored, to_, out) == 0) return;
    throw Error(fmt::format("cannot convert {} to {}", name_, lower(name_of(to_))),
                {.cause = fmt::format("it has a value beyond {}, which would become infinite",
                                      to_ == DType::f16 ? "65,504" : "3.39e38"),
                 .works = to_ == DType::f16 ? "--dtype bf16, which has the range of f32" : "--dtype f32"});
  }

  void expect(const Region& region, ReadPlan& plan) const override { inner_->expect(region, plan); }

 private:
  std::shared_ptr<const Source> inner_;
  std::string name_;
  DType from_;
  DType to_;
};

}  // namespace

Data cast_to(const Data& dtype) { return Data::List(1, Data{{"name", "cast"}, {"dtype", dtype}}); }

DType float_dtype_from(const Data& name) {
  const auto dtype = parse_dtype(name.as_text());
  if (dtype && is_convertible(*dtype)) return *dtype;
  throw Error(fmt::format("cannot convert to the dtype `{}`", name.as_text()),
              {.where = name.origin(), .works = "f32, bf16 or f16"});
}

std::shared_ptr<Parameter> cast(const Parameter& parameter, DType dtype) {
  if (!is_convertible(parameter.dtype) || !is_convertible(dtype))
    throw Error(
        fmt::format("cannot convert {} from {} to {}", parameter.name, name_of(parameter.dtype), name_of(dtype)));
  auto result = std::make_shared<Parameter>(parameter);
  result->dtype = dtype;
  if (parameter.source && dtype != parameter.dtype) result->source = std::make_shared<CastSource>(parameter, dtype);
  return result;
}

Cast::Cast(const Data& options) : dtype_(float_dtype_from(options.at("dtype"))), match_(options.text("match", "**")) {
  options.allow_only({"dtype", "match"});
}

bool Cast::chooses(const std::string& path, const Parameter& parameter) const {
  return is_convertible(parameter.dtype) && !parameter.encoded &&
         (path_matches(match_, path) || path_matches(match_ + ".**", path));
}

NodePtr Cast::visit_module(const std::string& path, const std::shared_ptr<Module>& node) {
  if (std::exchange(is_first_, false) && match_ != "**") {
    names_precise_ = true;
    walk(path, *node, [&](const std::string& below, const NodePtr& child) {
      const auto* parameter = node_as<Parameter>(*child);
      if (parameter != nullptr && !parameter->keeps_precision && chooses(below, *parameter)) names_precise_ = false;
      return names_precise_;
    });
  }
  return visit_children(path, node);
}

NodePtr Cast::visit_parameter(const std::string& path, const std::shared_ptr<Parameter>& node) {
  const bool is_spared = node->keeps_precision && dtype_ != DType::f32 && !names_precise_;
  return !is_spared && chooses(path, *node) ? cast(*node, dtype_) : node;
}

}  // namespace shardwright
