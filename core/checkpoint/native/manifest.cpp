#include "checkpoint/native/manifest.hpp"

#include <fmt/format.h>

#include <charconv>
#include <map>
#include <shardwright/error.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "base/file.hpp"
#include "base/parse.hpp"
#include "checkpoint/json_text.hpp"
#include "checkpoint/safetensors.hpp"
#include "transfer/checksum.hpp"

namespace shardwright {
namespace {

/// Where the seal's digits start, or npos.
std::size_t seal_position(std::string_view json) {
  constexpr std::string_view key = "\"checksum\":";
  const std::size_t at = json.find(key);
  const std::size_t quote = at == std::string::npos ? at : json.find('"', at + key.size());
  return quote == std::string::npos || quote + unsealed.size() >= json.size() ? std::string::npos : quote + 1;
}

/// One line for each entry of a table: small, and still easy to read and to diff.
std::string entry_per_line(const Data& data, int depth) {
  if (!data.is_table() || data.as_table().empty() || depth == 2) return data.json();
  const std::string indent(2 * static_cast<std::size_t>(depth), ' ');
  std::vector<std::string> lines;
  for (const auto& [key, value] : data.as_table())
    lines.push_back(fmt::format("{}  {}: {}", indent, Data(key).json(), entry_per_line(value, depth + 1)));
  return fmt::format("{{\n{}\n{}}}", join(lines, ",\n"), indent);
}

/// Read from the text, since a newer version may be sealed and laid out in another way. 0 if there is none.
std::int64_t version_in(std::string_view text) {
  constexpr std::string_view key = "\"format_version\"";
  const std::size_t at = text.find(key);
  std::int64_t version = 0;
  if (const std::size_t digits = at == std::string::npos ? at : text.find_first_not_of(" :", at + key.size());
      digits != std::string::npos)
    std::from_chars(text.begin() + digits, text.end(), version);
  return version;
}

PlannedTensor tensor_from(const std::string& name, const Data& data, const std::vector<Spec>& specs, const Mesh& mesh) {
  const auto spec = static_cast<std::size_t>(data.at("spec").as_count(0));
  Shape shape = safetensors::shape_from(data.at("shape"));
  if (spec >= specs.size() || specs[spec].dims.size() != shape.size())
    throw Error(fmt::format("the spec of {} does not fit it", name));
  Shape stages = data.at("stages").as_ints();
  if (stages.empty() || std::ranges::min(stages) < 0 || std::ranges::max(stages) >= mesh.size("pp"))
    throw Error(fmt::format("the stages of {} are not those of the mesh", name));
  return {name,
          safetensors::dtype_from(data.at("dtype")),
          std::move(shape),
          specs[spec],
          std::move(stages),
          member_from(data["member"])};
}

Manifest manifest_from(const Data& data, const Location& path) {
  Manifest manifest{.job = from_hex(data.at("job")), .plan = {}, .side_files = {}, .metadata = data["metadata"]};
  Plan& plan = manifest.plan;
  plan.mesh = mesh_from(data.at("mesh"));
  if (plan.mesh.ranks() > max_stored_ranks)
    throw Error(fmt::format("it has more than {} ranks", with_commas(max_stored_ranks)));
  plan.family = data.text("family");
  for (const Data& cell : data["cells"].as_list()) plan.cells.push_back(cell.as_texts());
  for (const auto& [use, name] : data["ties"].as_table()) plan.ties[use] = name.as_text();
  std::vector<Spec> specs;
  for (const Data& spec : data["specs"].as_list()) specs.push_back(spec_from(spec));
  for (const auto& [name, tensor] : data.at("tensors").as_table())
    plan.tensors.push_back(tensor_from(name, tensor, specs, plan.mesh));
  if (std::ssize(manifest.metadata.as_table()) > max_metadata_keys) throw Error("it has too many keys of metadata");
  for (const auto& entry : manifest.metadata.as_table()) entry.second.as_text();
  for (const auto& [name, side] : data["side_files"].as_table()) {
    require_inside_folder(name, path);
    manifest.side_files.push_back({name, side.at("bytes").as_count(0), from_hex(side.at("checksum"))});
  }
  return manifest;
}

}  // namespace

void seal(std::span<char> json) {
  const std::string_view text(json.data(), json.size());
  const auto digits = json.subspan(seal_position(text)).begin();
  std::ranges::copy(unsealed, digits);
  std::ranges::copy(to_hex(checksum_of(text)), digits);
}

bool is_sealed(const std::string& json) {
  const std::size_t at = seal_position(json);
  if (at == std::string::npos) return false;
  // The first bytes to be added at a place are those that count.
  Checksum checksum(std::ssize(json));
  checksum.add(static_cast<std::int64_t>(at), bytes_in(unsealed));
  checksum.add(0, bytes_in(json));
  return json.compare(at, unsealed.size(), to_hex(checksum.value())) == 0;
}

std::string manifest_text(const Plan& plan, const Checkpoint& output) {
  std::map<Spec, std::int64_t> spec_numbers;
  Data::List specs;
  JsonText tensors;
  for (const PlannedTensor& tensor : plan.tensors) {
    const auto [number, is_new] = spec_numbers.try_emplace(tensor.spec, std::ssize(specs));
    if (is_new) specs.push_back(to_data(tensor.spec));
    tensors << (&tensor == plan.tensors.data() ? "\n    " : ",\n    ") << Data(tensor.name).json();
    tensors << R"(: {"dtype":")" << name_of(tensor.dtype) << R"(","shape":[)";
    for (const std::int64_t size : tensor.shape) tensors.next() << size;
    tensors << R"(],"spec":)" << number->second << R"(,"stages":[)";
    for (const std::int64_t stage : tensor.stages) tensors.next() << stage;
    tensors << "]";
    if (tensor.member != Member{}) tensors << R"(,"member":)" << to_data(tensor.member).json();
    tensors << "}";
  }
  Data::Table side_files;
  for (const SideFile& side : output.side_files) {
    // JSON cannot hold such a name. The file travels all the same, without a checksum.
    if (!is_utf8(side.name)) continue;
    side_files.emplace_back(side.name,
                            Data{{"bytes", side.size_bytes}, {"checksum", to_hex(side.checksum.value_or(0))}});
  }
  const Data data{{"checksum", unsealed},
                  {"format_version", native_version},
                  {"job", to_hex(0)},
                  {"mesh", to_data(plan.mesh)},
                  {"family", plan.family},
                  {"cells", plan.cells},
                  {"ties", Data::Table(plan.ties.begin(), plan.ties.end())},
                  {"metadata", output.metadata.as_table()},
                  {"side_files", std::move(side_files)},
                  {"specs", std::move(specs)}};
  std::string text = entry_per_line(data, 0);
  text.resize(text.rfind('\n'));
  text += ",\n  \"tensors\": {" + std::string(tensors.text()) + "\n  }\n}\n";
  if (std::ssize(text) > max_json_bytes)
    throw Error(fmt::format("the manifest would have more than {}, and could not be read", human_bytes(max_json_bytes)),
                {.works = "--weights-only, or another --format"});
  seal(text);
  return text;
}

std::size_t job_position(std::string_view manifest) {
  constexpr std::string_view key = R"("job": ")";
  return manifest.find(key) + key.size();
}

std::string with_job(std::string manifest, std::uint64_t job) {
  manifest.replace(job_position(manifest), to_hex(job).size(), to_hex(job));
  seal(manifest);
  return manifest;
}

Manifest read_manifest(const Location& path) {
  std::string text = read_text_file(path, max_json_bytes);
  // A copy through Git or FTP on Windows changes every line's end, and nothing that matters.
  if (text.starts_with("{\r\n")) std::erase(text, '\r');
  const auto unreadable = [&](const std::string& cause, const std::string& works) {
    return Error(fmt::format("cannot read {}", path.string()), {.cause = cause, .works = works});
  };
  if (const std::int64_t version = version_in(text); version > native_version) {
    throw unreadable(
        fmt::format("it has format version {}, and this Shardwright reads up to version {}", version, native_version),
        "a newer Shardwright");
  }
  if (!is_sealed(text))
    throw unreadable("its checksum fails, so it was cut off or changed after it was written",
                     "copy or write the checkpoint again");
  const Data data = parse_json(text, path.string());
  try {
    return manifest_from(data, path);
  } catch (const Error& problem) {
    throw unreadable(problem.what(), "");
  }
}

}  // namespace shardwright
