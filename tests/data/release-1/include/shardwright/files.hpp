// Reading a checkpoint's headers and indexes, with errors that name the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <shardwright/data.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// Throws, before it allocates, unless the file holds that stretch.
SHARDWRIGHT_API std::string read_bytes(const std::filesystem::path& path, std::int64_t offset, std::int64_t size);

/// JSON that a program wrote. A repeated key is an error. `name` says in errors what was being read.
SHARDWRIGHT_API Data parse_json(std::string_view text, const std::string& name);

/// JSON that a person may have edited. Values know their origin, and Python's NaN and Infinity are read.
SHARDWRIGHT_API Data read_json_file(const std::filesystem::path& path);

/// Throws unless `name`, which the file `listed_in` gave, stays inside that file's folder. The named file itself may be
/// a link, as in the Hugging Face cache, but no folder on the way to it.
SHARDWRIGHT_API void require_inside_folder(const std::string& name, const std::filesystem::path& listed_in);

/// A folder's entries, in natural order: rank 2 comes before rank 10.
SHARDWRIGHT_API std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder);

}  // namespace shardwright
