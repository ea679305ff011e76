#include "checkpoint/identity.hpp"

#include <elf.h>
#include <fmt/format.h>

#include <charconv>
#include <cstring>
#include <shardwright/files.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/tables.hpp>

#include "base/file.hpp"
#include "checkpoint/json_text.hpp"
#include "checkpoint/native/manifest.hpp"
#include "checkpoint/native/native.hpp"
#include "registry/ledger.hpp"
#include "transfer/checksum.hpp"

namespace shardwright {
namespace {

/// The linker's hash of a library, which it notes near the start. Empty if there is none.
std::string build_id_of(const std::filesystem::path& file, std::int64_t size) {
  constexpr std::uint32_t hash_bytes = 20;
  const Elf64_Nhdr header{sizeof ELF_NOTE_GNU, hash_bytes, NT_GNU_BUILD_ID};
  std::string note(sizeof header, '\0');
  std::memcpy(note.data(), &header, sizeof header);
  note.append(ELF_NOTE_GNU, sizeof ELF_NOTE_GNU);
  const std::string start = read_bytes(file, 0, std::min<std::int64_t>(size, 4096));
  const std::size_t at = start.starts_with(ELFMAG) ? start.find(note) : std::string::npos;
  return at == std::string::npos ? "" : start.substr(at + note.size(), hash_bytes);
}

/// By their contents, since a job that is moved to another machine meets other copies of the same files.
std::string plugins_text(const Registry& registry) {
  return Ledger::of(registry).fingerprint([](const std::filesystem::path& file) -> std::string {
    if (!std::filesystem::exists(file)) return "";
    const auto size = static_cast<std::int64_t>(std::filesystem::file_size(file));
    const std::string id = file.extension() == ".toml" ? "" : build_id_of(file, size);
    return id.empty() ? to_hex(stream_file(file, [](auto... /*stretch*/) {})) : fmt::format("{}:{}", size, id);
  });
}

std::string settings_text(const Data& settings) {
  Data decisive = without(settings, {"model", "adapter", "base", "like", "job_file", "plugins", "steps", "threads",
                                     "runtime", "quiet", "json"});
  decisive.set("output", without(settings["output"], {"path", "force", "sync"}));
  return decisive.json();
}

}  // namespace

std::string layout_text(const Checkpoint& output) {
  std::string text;
  for (const StoredFile& file : output.files) text += fmt::format("{} {}\n", file.name, file.size_bytes);
  Shape numbers;
  for (const StoredTensor& tensor : output.tensors) {
    numbers.assign({static_cast<std::int64_t>(tensor.dtype), static_cast<std::int64_t>(checksum_of(tensor.name))});
    for (const Piece& piece : tensor.pieces) {
      numbers.push_back(static_cast<std::int64_t>(piece.file));
      numbers.push_back(piece.offset_bytes);
      for (const Ranges& ranges : piece.region) {
        for (const Range& range : ranges) {
          numbers.push_back(range.begin);
          numbers.push_back(range.end);
        }
        numbers.push_back(-1);
      }
    }
    text += HexDigits(checksum_of(std::as_bytes(std::span(numbers))));
  }
  return text;
}

std::uint64_t run_identity(const Context& context, const std::string& format, const Checkpoint& output) {
  return checksum_of(fmt::format("{}\n{}\n{}\n{}\n{}\n{}", format, output.tag.value_or(""),
                                 context.originals.identity(), settings_text(context.settings),
                                 plugins_text(context.registry), layout_text(output)));
}

std::uint64_t job_of(const std::string& format, const Checkpoint& output) {
  std::string text = fmt::format("{}\n{}\n{}\n", format, layout_text(output),
                                 output.provenance ? output.provenance->arguments.json() : "");
  for (const SideFile& side : output.side_files) text += side.name + to_hex(side.checksum.value_or(0));
  return job_id(text, output);
}

std::uint64_t job_id(std::string_view text, const Checkpoint& output) {
  std::string values = output.tag.value_or("");
  std::string of_tensor;
  for (std::size_t t = 0; t < output.tensors.size() && !output.tag; ++t) {
    of_tensor.clear();
    for (const Piece& piece : output.tensors[t].pieces) of_tensor += HexDigits(piece.checksum.value_or(0));
    values += HexDigits(checksum_of(of_tensor));
  }
  Checksum both(std::ssize(text) + std::ssize(values));
  both.add(0, bytes_in(text));
  both.add(std::ssize(text), bytes_in(values));
  return both.value();
}

std::uint64_t id_of_job(const std::string& format, const Plan& plan, const Checkpoint& output) {
  return format == native_format ? job_id(manifest_text(plan, output), output) : job_of(format, output);
}

std::optional<std::uint64_t> job_in_folder(const Location& folder, const std::string& format, const Plan& plan,
                                           const Checkpoint& output) try {
  const bool is_native = format == native_format;
  const Location index = folder / (is_native ? manifest_name : job_file_name);
  if (!is_regular_file(index)) return std::nullopt;
  // The index of any other layout has other bytes around its id.
  const std::string own = is_native ? manifest_text(plan, output) : to_hex(0) + "\n";
  if (file_size(index) != std::ssize(own)) return std::nullopt;
  const std::string theirs = read_bytes(index, 0, std::ssize(own));
  const char* digits = theirs.data() + (is_native ? job_position(own) : 0);
  std::uint64_t job = 0;
  std::from_chars(digits, digits + to_hex(0).size(), job, 16);
  return theirs == (is_native ? with_job(own, job) : to_hex(job) + "\n") ? std::optional(job) : std::nullopt;
} catch (const std::filesystem::filesystem_error&) {
  // Another machine has just set it aside.
  return std::nullopt;
}

}  // namespace shardwright
