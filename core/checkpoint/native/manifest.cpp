#include "checkpoint/native/manifest.hpp"

#include <fmt/format.h>

#include <charconv>
#include <map>
#include <shardwright/error.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>
#include <unordered_map>
#include <unordered_set>

#include "base/file.hpp"
#include "base/parse.hpp"
#include "checkpoint/json_scanner.hpp"
#include "checkpoint/safetensors.hpp"
#include "transfer/checksum.hpp"

namespace shardwright {
namespace {

constexpr std::string_view before_tensors = ",\n  \"tensors\": {";
constexpr std::string_view after_tensors = "\n  }\n}\n";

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

std::vector<Spec> specs_in(const Data& manifest) {
  std::vector<Spec> specs;
  for (const Data& spec : manifest["specs"].as_list()) specs.push_back(spec_from(spec));
  return specs;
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
  const std::vector<Spec> specs = specs_in(data);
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

/// As manifest_text() gives it, with a line for each tensor. Like tensors have the same line, which is parsed once.
Manifest scan_manifest(std::string_view json, const Location& path) {
  JsonScanner::require_modest(json);
  JsonScanner text(json);
  const std::string_view start = text.next(json.find(before_tensors));
  std::vector<Spec> specs;
  Manifest manifest = JsonScanner::with_parsed(fmt::format("{}{}}}}}", start, before_tensors), [&](const Data& data) {
    specs = specs_in(data);
    return manifest_from(data, path);
  });
  std::vector<PlannedTensor>& tensors = manifest.plan.tensors;
  JsonScanner::require(tensors.empty());
  const auto lines = static_cast<std::size_t>(std::ranges::count(text.rest(), '\n'));
  JsonScanner::require(lines <= max_tensors);
  tensors.reserve(lines);
  std::unordered_set<std::string_view> names(lines);
  std::unordered_map<std::string_view, std::size_t> firsts;
  text.expect(before_tensors);
  for (bool has_more = true; has_more;) {
    const std::string_view name = text.expect("\n    \"").plain();
    std::string_view line = text.expect("\": ").until('\n');
    has_more = line.ends_with(',');
    line.remove_suffix(has_more ? 1 : 0);
    JsonScanner::require(names.insert(name).second);
    const auto [first, is_new] = firsts.try_emplace(line, tensors.size());
    const auto from_line = [&](const Data& data) { return tensor_from({}, data, specs, manifest.plan.mesh); };
    tensors.push_back(is_new ? JsonScanner::with_parsed(line, from_line) : tensors[first->second]);
    tensors.back().name = name;
  }
  JsonScanner::require(text.rest() == after_tensors);
  return manifest;
}

void write_tensor(const PlannedTensor& tensor, std::int64_t spec, JsonText& text) {
  std::string spare;
  text << "\n    \"" << escaped(tensor.name, spare) << R"(": {"dtype":")" << name_of(tensor.dtype) << R"(","shape":[)";
  for (const std::int64_t size : tensor.shape) text.next() << size;
  text << R"(],"spec":)" << spec << R"(,"stages":[)";
  for (const std::int64_t stage : tensor.stages) text.next() << stage;
  text << "]";
  if (const Member& member = tensor.member; member != Member{}) {
    text << R"(,"member":[)" << member.index << "," << member.count << ",[";
    for (const std::string& axis : member.axes) text.next() << "\"" << escaped(axis, spare) << "\"";
    text << "]]";
  }
  text << "}";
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
  Shape spec_of;
  constexpr std::size_t usual_line_bytes = 96;
  std::size_t lines_bytes = 0;
  for (const PlannedTensor& tensor : plan.tensors) {
    const auto [number, is_new] = spec_numbers.try_emplace(tensor.spec, std::ssize(specs));
    if (is_new) specs.push_back(to_data(tensor.spec));
    spec_of.push_back(number->second);
    lines_bytes += tensor.name.size() + usual_line_bytes;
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
  const std::string start = entry_per_line(data, 0);
  JsonText json;
  json.reserve(start.size() + lines_bytes);
  json << std::string_view(start).substr(0, start.rfind('\n')) << before_tensors;
  for (std::size_t t = 0; t < plan.tensors.size(); ++t) write_tensor(plan.tensors[t], spec_of[t], json.next());
  std::string text = std::move(json << after_tensors).take();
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
  if (auto scanned = JsonScanner::if_usual([&] { return scan_manifest(text, path); })) return std::move(*scanned);
  const Data data = parse_json(text, path.string());
  try {
    return manifest_from(data, path);
  } catch (const Error& problem) {
    throw unreadable(problem.what(), "");
  }
}

}  // namespace shardwright
