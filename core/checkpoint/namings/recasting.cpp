#include "checkpoint/namings/recasting.hpp"

#include <fmt/format.h>

#include <cmath>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "base/buffer.hpp"
#include "checkpoint/namings/companions.hpp"
#include "checkpoint/namings/numbers.hpp"
#include "model/expression.hpp"
#include "transfer/runs.hpp"

namespace shardwright {
namespace {

/// Two steps of f32. Libraries round their functions differently.
constexpr double function_tolerance = 0x1p-22;

Error changed_since(const std::string& name, const std::string& cause) {
  return Error(fmt::format("{} is not as it was written", name),
               {.cause = cause, .works = "--names stored, which keeps the tensors as they are"});
}

/// Floats in another width that holds them all.
class WidthSource final : public PatchedSource {
 public:
  WidthSource(StateDict::Tensor inner, DType dtype) : inner_(std::move(inner)), dtype_(dtype) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    Buffer first;
    Buffer second;
    const std::span<std::byte> given = first.take(bytes_of(inner_.dtype, count(region)));
    inner_.source->read(region, given);
    convert(inner_.dtype, given, dtype_, out);
    if (dtype_ == DType::f32) return;
    const std::span<std::byte> again = second.take(std::ssize(given));
    convert(dtype_, out, inner_.dtype, again);
    if (!std::ranges::equal(given, again))
      throw changed_since(inner_.name, fmt::format("it came from {}, which cannot hold its values", name_of(dtype_)));
  }

  void expect(const Region& region, ReadPlan& plan) const override { inner_.source->expect(region, plan); }
  std::vector<std::string> remarks() const override { return inner_.source->remarks(); }
  Patches patches(const Shape& shape) const override { return patches_of(inner_.source.get(), shape); }

 private:
  StateDict::Tensor inner_;
  DType dtype_;
};

StateDict::Tensor in_width(const StateDict::Tensor& tensor, DType dtype) {
  if (dtype == tensor.dtype) return tensor;
  if (is_convertible(dtype) && is_convertible(tensor.dtype))
    return {tensor.name, dtype, tensor.shape, std::make_shared<WidthSource>(tensor, dtype)};
  require_numbers(tensor.name, tensor.dtype, tensor.shape);
  return computed_tensor(tensor.name, dtype, tensor.shape, [tensor] { return numbers_in(tensor); });
}

std::optional<DType> dtype_called(const Data& name) {
  if (name.is_null()) return std::nullopt;
  if (const auto dtype = parse_dtype(name.as_text())) return dtype;
  throw Error(fmt::format("there is no dtype `{}`", name.as_text()), {.where = name.origin()});
}

/// `function` sees each value as `x`, with its `index` and the weight's `rows`.
Numbers mapped(const Data& function, Numbers values, const Data& rows) {
  if (function.is_null()) return values;
  const Expression expression = parse_expression(function);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Data names{{"x", values[i]}, {"index", i}, {"rows", rows}};
    values[i] = evaluate(expression, [&](const std::string& name, bool /*optional*/) { return names[name]; }).as_real();
  }
  return values;
}

/// For an element of a tensor of this shape, the one that it repeats.
std::size_t repeated_element(std::int64_t element, const Shape& shape, const Shape& repeats) {
  std::int64_t original = 0;
  for (std::int64_t d = std::ssize(repeats) - 1, stride = 1; d >= 0; element /= shape[d--]) {
    original += element % shape[d] / repeats[d] * stride;
    stride *= shape[d] / repeats[d];
  }
  return static_cast<std::size_t>(original);
}

Numbers spread(Numbers values, const Shape& shape, const Shape& repeats) {
  if (repeats.empty()) return values;
  Numbers all;
  for (std::int64_t i = 0; i < count(shape); ++i) all.push_back(values[repeated_element(i, shape, repeats)]);
  return all;
}

Numbers thinned(const StateDict::Tensor& held, const Shape& repeats) {
  Numbers all = numbers_in(held);
  if (repeats.empty()) return all;
  Numbers values(all.size() / static_cast<std::size_t>(count(repeats)));
  for (std::size_t i = 0; i < all.size(); ++i) values[repeated_element(std::int64_t(i), held.shape, repeats)] = all[i];
  if (spread(values, held.shape, repeats) != all) throw changed_since(held.name, "the copies of one value differ");
  return values;
}

/// A function's rounding hides the last bits of its argument. Most models are 16-bit, so such an argument is preferred.
Numbers arguments_for(const Recasting& how, const Numbers& results) {
  Numbers arguments = mapped(how.restored, results, {});
  for (const DType dtype : {DType::f16, DType::bf16}) {
    Numbers shorter = rounded_to(dtype, arguments);
    const auto is_near = [](double a, double b) { return std::fabs(a - b) <= function_tolerance * std::fabs(b); };
    if (std::ranges::equal(mapped(how.values, shorter, {}), results, is_near)) return shorter;
  }
  return arguments;
}

Numbers recovered_values(const Recast& recast, const StateDict::Tensor& held, const Data& given) {
  const Numbers results = thinned(held, recast.repeats);
  if (recast.how.values.is_null()) return mapped(recast.how.restored, results, recast.rows);
  if (!given.has("values")) return arguments_for(recast.how, results);
  Numbers arguments;
  for (const Data& value : given["values"].as_list()) arguments.push_back(value.as_real());
  if (rounded_to(held.dtype, mapped(recast.how.values, arguments, {})) != results)
    throw changed_since(held.name, "it does not follow from the values that the file's metadata records");
  return arguments;
}

/// `change` gives a piece's region and strides their new dims.
void reshape_pieces(StoredTensor& tensor, const std::function<void(Region&, Shape&)>& change) {
  for (Piece& piece : tensor.pieces) {
    if (piece.strides.empty()) piece.strides = dense_strides(piece.region);
    change(piece.region.edit(), piece.strides.edit());
  }
}

StoredTensor first_term(std::int64_t tp, const std::shared_ptr<const OpenCheckpoint>& files, const StoredTensor& sum) {
  Shape shape = sum.shape;
  shape.front() /= tp;
  if (!coverage_of(sum).gap) {
    const auto source = std::make_shared<StoredSource>(files, sum, ReadOptions{});
    const Numbers all = numbers_in({sum.name, sum.dtype, sum.shape, source});
    if (std::any_of(all.begin() + count(shape), all.end(), [](double value) { return value != 0; }))
      throw changed_since(sum.name, "only the first rank should add it, and another has values too");
  }
  return {sum.name, sum.dtype, shape, pieces_through(whole_view(sum.name, shape), sum)};
}

}  // namespace

Recasting recasting_of(const Convention& convention, const Convention::Match& match) {
  const Data& entry = match.mapping->entry;
  const Data locals = companion_locals(convention, match);
  const auto value = [&](const char* key) { return convention.compute(entry[key], locals); };
  const auto flag = [&](const char* key) { return entry.has(key) && convention.holds(entry[key], locals); };
  const Data scalar = value("scalar");
  const Data per = value("per");
  return {.dtype = dtype_called(value("dtype")),
          .from = dtype_called(value("from")),
          .scalar = scalar.is_null() ? std::nullopt : std::optional(scalar.as_count(0)),
          .repeated = value("repeated").as_ints(),
          .values = entry["values"],
          .restored = entry["restored"],
          .per = per.is_null() ? 1 : per.as_count(),
          .is_shared = flag("shared"),
          .is_uncut = flag("uncut") || !scalar.is_null(),
          .is_turned = flag("turned"),
          .is_squeezed = flag("squeezed"),
          .is_summed = flag("summed")};
}

Recast::Recast(const Convention& convention, const Convention::Match& match, Recasting recasting,
               std::string logical_name)
    : name(std::move(logical_name)), how(std::move(recasting)), repeats(how.repeated) {
  const bool needs_rows = !how.restored.is_null() && match.mapping->entry["rows"].is_list();
  const Shape all_rows = needs_rows ? convention.compute(match.mapping->entry["rows"]).as_ints() : Shape();
  std::int64_t parts = 0;
  for (std::size_t p = 0; p < match.mapping->holds.size() && (needs_rows || how.scalar); ++p) {
    if (!match.mapping->holds[p].front().match(name)) continue;
    ++parts;
    if (p < all_rows.size()) rows = checked_add(rows.is_null() ? 0 : rows.as_int(), all_rows[p]);
  }
  // Parts of one weight have one scale, and each has a place for it.
  if (how.scalar) repeats = {how.is_shared ? 1 : parts};
  if (std::ranges::all_of(repeats, [](std::int64_t times) { return times <= 1; })) repeats.clear();
}

StateDict::Tensor Recast::stored(const StateDict::Tensor& logical) const {
  const DType dtype = how.dtype.value_or(logical.dtype);
  if (repeats.empty() && !how.scalar && how.values.is_null()) return in_width(logical, dtype);
  Shape shape = how.scalar ? Shape{1} : logical.shape;
  if (count(shape) != count(logical.shape) || (!repeats.empty() && repeats.size() != shape.size())) {
    throw Error(fmt::format("{} has the shape {}, which does not fit the config", name, bracketed(logical.shape)),
                {.works = "the config that belongs to these weights"});
  }
  require_numbers(name, logical.dtype, logical.shape);
  for (std::size_t d = 0; d < repeats.size(); ++d) shape[d] = checked_multiply(shape[d], repeats[d]);
  StateDict::Tensor made =
      computed_tensor(name, dtype, shape, [logical, shape, function = how.values, repeats = repeats] {
        return spread(mapped(function, numbers_in(logical), {}), shape, repeats);
      });
  if (shape == logical.shape && how.values.is_text())
    made.source = as_function(made.source, how.values.as_text(), logical.source);
  return made;
}

Data Recast::given(const StateDict::Tensor& logical) const {
  Data record;
  if (logical.dtype != how.from.value_or(how.dtype.value_or(logical.dtype)))
    record.set("dtype", name_of(logical.dtype));
  if (how.scalar && *how.scalar != std::ssize(logical.shape)) record.set("dims", logical.shape.size());
  if (how.values.is_null()) return record;
  const Numbers values = numbers_in(logical);
  if (std::ranges::all_of(values, [](double value) { return std::isfinite(value); })) record.set("values", values);
  return record;
}

StateDict::Tensor Recast::recovered(const StateDict::Tensor& held, const Data& given) const {
  const DType dtype = dtype_called(given["dtype"]).value_or(how.from.value_or(held.dtype));
  if (is_plain()) return in_width(held, dtype);
  Shape shape = held.shape;
  const auto misfit = [&] { return changed_since(name, "its shape is " + bracketed(held.shape)); };
  for (std::size_t d = 0; d < repeats.size(); ++d) {
    if (shape.size() != repeats.size() || shape[d] % repeats[d] != 0) throw misfit();
    shape[d] /= repeats[d];
  }
  if (how.scalar && count(shape) != 1) throw misfit();
  if (how.scalar) shape.assign(std::clamp<std::int64_t>(given.integer("dims", *how.scalar), 0, 2), 1);
  return computed_tensor(name, dtype, shape, [recast = *this, held, given, dtype] {
    Numbers values = recovered_values(recast, held, given);
    if (recast.how.values.is_null() && !holds_exactly(dtype, values))
      throw changed_since(held.name, fmt::format("it came from {}, which cannot hold its values", name_of(dtype)));
    return values;
  });
}

void finish_stored(const Recasting& recasting, std::int64_t tp, StateDict::Tensor& tensor) {
  if (recasting.is_turned) {
    if (tensor.shape.size() < 2) throw Error(fmt::format("{} is no matrix", tensor.name));
    std::iter_swap(tensor.shape.rbegin(), tensor.shape.rbegin() + 1);
    tensor.source = turned(tensor.dtype, tensor.source);
  }
  if (recasting.is_squeezed) {
    tensor = computed_tensor(tensor.name, tensor.dtype, Shape(tensor.shape.begin(), tensor.shape.end() - 1),
                             [tensor] { return numbers_in(tensor); });
  }
  if (recasting.is_summed) {
    const auto terms = std::make_shared<ViewedSource>(tensor.dtype);
    terms->add(whole_view(tensor.name, tensor.shape), tensor.source);
    tensor.shape.front() = checked_multiply(tensor.shape.front(), tp);
    tensor.source = terms;
  }
}

StoredTensor unfinished(const Recasting& recasting, std::int64_t tp, const std::shared_ptr<const OpenCheckpoint>& files,
                        StoredTensor tensor) {
  if (recasting.is_summed && !tensor.shape.empty()) tensor = first_term(tp, files, tensor);
  if (recasting.is_squeezed) {
    tensor.shape.push_back(1);
    reshape_pieces(tensor, [](Region& region, Shape& strides) {
      region.push_back({{0, 1}});
      strides.push_back(1);
    });
  }
  if (recasting.is_turned && tensor.shape.size() >= 2) {
    std::iter_swap(tensor.shape.rbegin(), tensor.shape.rbegin() + 1);
    reshape_pieces(tensor, [](Region& region, Shape& strides) {
      std::iter_swap(region.rbegin(), region.rbegin() + 1);
      std::iter_swap(strides.rbegin(), strides.rbegin() + 1);
    });
  }
  return tensor;
}

}  // namespace shardwright
