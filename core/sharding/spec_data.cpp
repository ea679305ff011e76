#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

Data to_data(const Cut& cut) {
  Data data{{"axes", cut.axes}};
  if (cut.grain == Grain{}) return data;
  Data parts;
  for (const Part& part : cut.grain.parts) {
    Data entry{{"share", part.share}, {"units", part.units}, {"leaders", part.leaders}};
    if (part.bundle > 1) entry.set("bundle", part.bundle);
    parts.push(std::move(entry));
  }
  data.set("parts", std::move(parts));
  data.set("rounds", cut.grain.rounds);
  return data;
}

void require_distinct(std::vector<std::string> axes) {
  std::ranges::sort(axes);
  if (const auto twice = std::ranges::adjacent_find(axes); twice != axes.end())
    throw Error(fmt::format("a tensor is cut twice over the axis `{}`", *twice));
}

Cut cut_from(const Data& data) {
  Cut cut{data.at("axes").as_texts()};
  if (data["parts"].as_list().empty()) return cut;
  cut.grain = {.parts = {}, .rounds = data.at("rounds").as_count()};
  for (const Data& part : data["parts"].as_list()) {
    cut.grain.parts.push_back({part.at("share").as_count(), part.at("units").as_count(0),
                               part.at("leaders").as_count(0), part.has("bundle") ? part["bundle"].as_count() : 1});
  }
  return cut;
}

}  // namespace

Data to_data(const Mesh& mesh) {
  Data::Table axes;
  for (const Axis& axis : mesh.axes()) {
    if (axis.size > 1) axes.emplace_back(axis.name, axis.size);
  }
  return axes;
}

Data to_data(const Spec& spec) {
  Data::List dims;
  for (const auto& cuts : spec.dims) {
    Data& steps = dims.emplace_back(Data::List{});
    for (const Cut& cut : cuts) steps.push(to_data(cut));
  }
  return dims;
}

Data to_data(const Member& member) { return Data::List{member.index, member.count, member.axes}; }

Data to_data(const Region& region) {
  Data::List dims;
  for (const Ranges& ranges : region) {
    Data& pairs = dims.emplace_back(Data::List{});
    for (const Range& range : ranges) pairs.push(Shape{range.begin, range.end});
  }
  return dims;
}

Mesh mesh_from(const Data& data) {
  std::vector<Axis> axes;
  for (const auto& [name, size] : data.as_table()) axes.push_back({name, size.as_count()});
  return Mesh(std::move(axes));
}

Spec spec_from(const Data& data) {
  Spec spec;
  for (const Data& steps : data.as_list()) {
    auto& cuts = spec.dims.emplace_back();
    for (const Data& step : steps.as_list()) cuts.push_back(cut_from(step));
  }
  require_distinct(cut_axes(spec));
  return spec;
}

Member member_from(const Data& data) {
  if (data.is_null()) return {};
  const Data::List& fields = data.as_list();
  if (fields.size() != 3 || fields[0].as_count(0) >= fields[1].as_count())
    throw Error(fmt::format("{} is no place in a stack", data.json().substr(0, 200)));
  require_distinct(fields[2].as_texts());
  return {fields[0].as_int(), fields[1].as_int(), fields[2].as_texts()};
}

Region region_from(const Data& data, const Shape& shape) {
  const auto refuse = [&] {
    return Error(fmt::format("the ranges {} do not fit the shape {}", data.json().substr(0, 200), bracketed(shape)));
  };
  if (data.as_list().size() != shape.size()) throw refuse();
  Region region(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d) {
    std::int64_t reached = 0;
    for (const Data& pair : data.as_list()[d].as_list()) {
      const Shape ends = pair.as_ints();
      if (ends.size() != 2 || ends[0] < reached || ends[1] < ends[0] || ends[1] > shape[d]) throw refuse();
      append(region[d], {ends[0], ends[1]});
      reached = ends[1];
    }
  }
  return region;
}

}  // namespace shardwright
