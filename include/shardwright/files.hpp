// Reading a checkpoint's headers and indexes from any storage, with errors that name the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <shardwright/data.hpp>
#include <shardwright/location.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// Throws, before it allocates, unless the file holds that stretch; and if it is a Git LFS pointer.
SHARDWRIGHT_API std::string read_bytes(const Location& path, std::int64_t offset, std::int64_t size);
/// A whole text file, without its byte-order mark. Throws unless it is UTF-8.
SHARDWRIGHT_API std::string read_text_file(const Location& path, std::int64_t max_bytes);

/// JSON that a program wrote, with Python's NaN and Infinity. A repeated key is an error. `name` says in errors what
/// was being read.
SHARDWRIGHT_API Data parse_json(std::string_view text, const std::string& name);
/// The same, from a file that a person may have edited. Values know their origin.
SHARDWRIGHT_API Data read_json_file(const Location& path);

/// Returns once all earlier items of side_by_side() are done.
using AwaitTurn = std::function<void()>;

/// Calls `work` for each item below `items`, such as a checkpoint's files, several at once: as many as the storage of
/// `place` gains from, or as the job has threads. What an item does after `await_turn()` happens in order, so that is
/// where it touches anything shared, or takes much memory. The earliest item's error is thrown, as from a plain loop.
///
///   side_by_side(folder, names.size(), [&](std::size_t f, const AwaitTurn& await_turn) {
///     const Data index = read_json_file(folder / names[f]);
///     await_turn();
///     add(index);
///   });
SHARDWRIGHT_API void side_by_side(const Location& place, std::size_t items,
                                  const std::function<void(std::size_t, const AwaitTurn&)>& work);

/// Throws unless `name`, which the file `listed_in` gave, stays inside that file's folder. The named file itself may be
/// a link, as in a cache of downloads, but no folder on the way to it.
SHARDWRIGHT_API void require_inside_folder(const std::string& name, const Location& listed_in);

/// A folder's entries, in natural order: rank 2 comes before rank 10.
SHARDWRIGHT_API std::vector<Location> list_folder(const Location& folder);
SHARDWRIGHT_API std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder);

/// A local path as a user typed it: a leading `~` is expanded, and a relative path starts at `base`. Throws for a URL.
SHARDWRIGHT_API std::filesystem::path typed_path(const std::string& text, const std::filesystem::path& base);

}  // namespace shardwright
