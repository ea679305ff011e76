// Transfers and their sides as Data.
#include <fmt/format.h>

#include <array>
#include <shardwright/checked.hpp>
#include <shardwright/error.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>
#include <shardwright/transfer.hpp>

namespace shardwright {
namespace {

constexpr std::array<std::string_view, 3> content_names{"model", "constant", "computed"};

Data box_data(const Transfer::Box& box, const Shape& steps) {
  Data::List ranges;
  for (std::size_t d = 0; d < box.size(); ++d) {
    Data& range = ranges.emplace_back(Shape{box[d].begin, box[d].end});
    if (!steps.empty() && steps[d] != 1) range.push(steps[d]);
  }
  return ranges;
}

Data patch_data(const Patch& patch) {
  Data::List dims;
  for (const Patch::Stretch& one : patch.dims)
    dims.emplace_back(Shape{one.begin, one.size, one.step, one.logical_dim, one.logical_begin});
  Data data{{"logical", patch.logical}, {"logical_shape", patch.logical_shape}, {"dims", std::move(dims)}};
  if (!patch.values.empty()) data.set("values", patch.values);
  return data;
}

Data side_tensor_data(const TransferSide::Tensor& tensor) {
  Data::List regions;
  for (const std::optional<Region>& region : *tensor.regions) regions.push_back(region ? to_data(*region) : Data());
  Data data{{"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}, {"regions", std::move(regions)}};
  Data::List patches;
  for (const Patch& patch : tensor.patches) patches.push_back(patch_data(patch));
  if (!patches.empty()) data.set("patches", std::move(patches));
  if (tensor.content != TransferSide::Content::model)
    data.set("content", content_names.at(static_cast<std::size_t>(tensor.content)));
  return data;
}

Shape sizes_from(const Data& data) {
  Shape shape;
  for (const Data& size : data.as_list()) shape.push_back(size.as_count(0));
  count(shape);
  return shape;
}

bool stretch_fits(const Patch::Stretch& one, std::int64_t size, const Shape& logical) {
  if (one.begin < 0 || one.size < 0 || one.step < 1 || one.logical_begin < 0) return false;
  if (one.size > 0 && checked_add(one.begin, checked_multiply(one.size - 1, one.step)) >= size) return false;
  if (one.logical_dim == -1) return one.size == 1;
  return one.logical_dim >= 0 && one.logical_dim < std::ssize(logical) &&
         checked_add(one.logical_begin, one.size) <= logical[one.logical_dim];
}

Patch patch_from(const Data& data, const Shape& shape) {
  data.allow_only({"logical", "logical_shape", "dims", "values"});
  Patch patch{data.at("logical").as_text(), sizes_from(data.at("logical_shape")), {}, data.text("values")};
  const Data::List& dims = data.at("dims").as_list();
  bool fits = dims.size() == shape.size();
  for (std::size_t d = 0; fits && d < dims.size(); ++d) {
    const Shape fields = dims[d].as_ints();
    fits = fields.size() == 5 &&
           stretch_fits(patch.dims.emplace_back(Patch::Stretch{fields[0], fields[1], fields[2], fields[3], fields[4]}),
                        shape[d], patch.logical_shape);
  }
  for (std::int64_t d = 0; d < std::ssize(patch.logical_shape); ++d)
    fits = fits && std::ranges::count(patch.dims, d, &Patch::Stretch::logical_dim) == 1;
  if (!fits)
    throw Error(fmt::format("the patch {} does not fit the shape {}", data.json().substr(0, 200), bracketed(shape)));
  return patch;
}

using SharedRegions = std::map<TransferSide::Regions, std::shared_ptr<const TransferSide::Regions>>;

TransferSide::Tensor side_tensor_from(const std::string& name, const Data& data, SharedRegions& alike) try {
  data.allow_only({"dtype", "shape", "regions", "patches", "content"});
  const std::optional<DType> dtype = parse_dtype(data.at("dtype").as_text());
  if (!dtype) throw Error(fmt::format("there is no dtype {}", data["dtype"].json()));
  const auto* content = std::ranges::find(content_names, data.text("content", content_names.front()));
  if (content == content_names.end()) throw Error(fmt::format("there is no content {}", data["content"].json()));
  TransferSide::Tensor tensor{name, *dtype, sizes_from(data.at("shape")), nullptr};
  tensor.content = static_cast<TransferSide::Content>(content - content_names.begin());
  TransferSide::Regions regions;
  for (const Data& region : data.at("regions").as_list())
    regions.push_back(region.is_null() ? std::nullopt : std::optional(region_from(region, tensor.shape)));
  auto& shared = alike[regions];
  if (!shared) shared = std::make_shared<const TransferSide::Regions>(std::move(regions));
  tensor.regions = shared;
  for (const Data& patch : data["patches"].as_list()) tensor.patches.push_back(patch_from(patch, tensor.shape));
  return tensor;
} catch (const Error& problem) {
  throw Error(fmt::format("cannot read how {} is held", name), {.cause = problem.what()});
}

}  // namespace

Data to_data(const Transfer& transfer) {
  Data::List copies;
  for (const Transfer::Copy& copy : transfer.copies) {
    Data& data = copies.emplace_back(Data{{"tensor", copy.tensor},
                                          {"source_rank", copy.source_rank},
                                          {"source_box", box_data(copy.source_box, copy.source_steps)},
                                          {"target_rank", copy.target_rank},
                                          {"target_box", box_data(copy.target_box, copy.target_steps)}});
    if (!copy.source_tensor.empty()) data.set("source_tensor", copy.source_tensor);
    if (!copy.order.empty()) data.set("order", copy.order);
    if (!copy.values.empty()) data.set("values", copy.values);
  }
  return copies;
}

Data to_table(const Transfer& transfer) {
  Data::List zeros;
  for (const Transfer::Zeros& one : transfer.zeros) {
    zeros.push_back(
        {{"tensor", one.tensor}, {"target_rank", one.target_rank}, {"target_box", box_data(one.target_box, {})}});
  }
  return {{"copies", to_data(transfer)},
          {"zeros", std::move(zeros)},
          {"dropped", transfer.dropped},
          {"kept", transfer.kept}};
}

Data to_data(const TransferSide& side) {
  Data::Table tensors;
  for (const TransferSide::Tensor& tensor : side.tensors) tensors.emplace_back(tensor.name, side_tensor_data(tensor));
  return {{"ranks", side.ranks},
          {"tensors", std::move(tensors)},
          {"ties", Data::Table(side.ties.begin(), side.ties.end())},
          {"config", side.config}};
}

TransferSide side_from(const Data& data) {
  data.allow_only({"ranks", "tensors", "ties", "config"});
  TransferSide side{data.has("ranks") ? data["ranks"].as_count(0) : 0, {}, {}, data["config"]};
  SharedRegions alike;
  for (const auto& [name, tensor] : data.at("tensors").as_table()) {
    side.tensors.push_back(side_tensor_from(name, tensor, alike));
    side.ranks = std::max<std::int64_t>(side.ranks, std::ssize(*side.tensors.back().regions));
  }
  if (side.ranks > Mesh::max_ranks) throw Error(fmt::format("a side cannot have {} ranks", side.ranks));
  for (const auto& [name, first] : data["ties"].as_table()) side.ties[name] = first.as_text();
  return side;
}

}  // namespace shardwright
