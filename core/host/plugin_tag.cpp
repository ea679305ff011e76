#include "host/plugin_tag.hpp"

#include <elf.h>
#include <fmt/format.h>

#include <cstring>
#include <shardwright/plugin.hpp>
#include <vector>

#include "base/file.hpp"

// The linker puts this at the ELF header of the library that this code is in.
extern "C" const Elf64_Ehdr __ehdr_start;

namespace shardwright {
namespace {

constexpr std::string_view tag_section{".sw_abi\0", 8};

class Elf {
 public:
  explicit Elf(const std::filesystem::path& path)
      : file_(path, File::Mode::read), size_(static_cast<std::uint64_t>(file_.size())) {}

  [[noreturn]] void refuse(const std::string& cause, const std::string& works = {}) const {
    throw Error(fmt::format("cannot load the plugin {}", file_.path().string()), {.cause = cause, .works = works});
  }

  PluginTag tag() const {
    if (size_ < SELFMAG || file_.read_text(0, SELFMAG) != ELFMAG)
      refuse(size_ == 0 ? "it is empty" : "it is not a shared library");
    const auto header = read<Elf64_Ehdr>(0);
    if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != __ehdr_start.e_machine) {
      refuse("it was built for another processor", "rebuild it on this kind of machine");
    }
    if (header.e_type != ET_DYN) refuse("it is not a shared library", "link it with -shared");
    for (const Elf64_Phdr& segment : read_all<Elf64_Phdr>(header.e_phoff, header.e_phnum))
      require(segment.p_offset, segment.p_filesz);
    const std::vector<Elf64_Shdr> sections = read_all<Elf64_Shdr>(header.e_shoff, header.e_shnum);
    if (header.e_shstrndx >= sections.size()) return {};
    const std::vector<char> names =
        read_all<char>(sections[header.e_shstrndx].sh_offset, sections[header.e_shstrndx].sh_size);
    for (const Elf64_Shdr& here : sections) {
      if (here.sh_name < names.size() &&
          std::string_view(names.data(), names.size()).substr(here.sh_name).starts_with(tag_section))
        return read<PluginTag>(here.sh_offset);
    }
    return {};
  }

 private:
  void require(std::uint64_t offset, std::uint64_t size) const {
    if (offset > size_ || size > size_ - offset) refuse("it is cut off (truncated)", "build or copy it again");
  }

  template <class T>
  std::vector<T> read_all(std::uint64_t offset, std::uint64_t count) const {
    require(offset, count * sizeof(T));
    std::vector<T> values(count);
    file_.read(static_cast<std::int64_t>(offset), std::as_writable_bytes(std::span(values)));
    return values;
  }

  template <class T>
  T read(std::uint64_t offset) const {
    return read_all<T>(offset, 1).front();
  }

  File file_;
  std::uint64_t size_;
};

}  // namespace

std::string read_plugin_name(const std::filesystem::path& path) {
  const Elf elf(path);
  const PluginTag tag = elf.tag();
  if (std::memcmp(tag.magic, "shardwright", sizeof tag.magic) != 0) {
    elf.refuse("it is not a Shardwright plugin: it has no tag", "define its entry point with SHARDWRIGHT_PLUGIN");
  }
  if (tag.abi != plugin_abi) {
    elf.refuse(fmt::format("it was built against other headers: it has plugin ABI {:x}, and this host has ABI {:x}",
                           tag.abi, plugin_abi),
               "rebuild it against the headers of this Shardwright");
  }
  if (tag.standard_library != standard_library_abi) {
    elf.refuse("it was built with another C++ standard library",
               "rebuild it with libstdc++'s C++11 ABI, and without _GLIBCXX_DEBUG");
  }
  return {tag.name, strnlen(tag.name, sizeof tag.name)};
}

}  // namespace shardwright
