#include "model/cast.hpp"

#include <fmt/format.h>

#include <atomic>
#include <shardwright/error.hpp>

#include "base/buffer.hpp"
#include "base/text.hpp"
#include "transfer/convert.hpp"

namespace shardwright {
namespace {

class CastSource final : public Source {
 public:
  CastSource(std::shared_ptr<const Source> inner, DType from, DType to)
      : inner_(std::move(inner)), from_(from), to_(to) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    Buffer buffer;
    const std::int64_t size = bytes_of(from_, count(region));
    const std::span<std::byte> stored =
        size <= std::ssize(out) ? out.last(static_cast<std::size_t>(size)) : buffer.take(size);
    inner_->read(region, stored);
    overflowed_ += convert(from_, stored, to_, out);
  }

  std::vector<std::string> remarks() const override {
    std::vector<std::string> all = inner_->remarks();
    if (overflowed_ > 0)
      all.push_back(
          fmt::format("{} overflowed {} and became infinite", plural(overflowed_, "value"), lower(name_of(to_))));
    return all;
  }

 private:
  std::shared_ptr<const Source> inner_;
  DType from_;
  DType to_;
  mutable std::atomic<std::int64_t> overflowed_ = 0;
};

}  // namespace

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
  if (parameter.source && dtype != parameter.dtype)
    result->source = std::make_shared<CastSource>(parameter.source, parameter.dtype, dtype);
  return result;
}

Cast::Cast(const Data& options) : dtype_(float_dtype_from(options.at("dtype"))), match_(options.text("match", "**")) {
  options.allow_only({"dtype", "match"});
}

NodePtr Cast::visit_parameter(const std::string& path, const std::shared_ptr<Parameter>& node) {
  const bool chosen = path_matches(match_, path) || path_matches(match_ + ".**", path);
  return chosen && is_convertible(node->dtype) && !node->encoded ? cast(*node, dtype_) : node;
}

}  // namespace shardwright
