// What a job does to its input. Each tensor, row, file and config key is carried, unless it is listed here.
#pragma once

#include <shardwright/export.hpp>
#include <string>
#include <vector>

namespace shardwright {

struct SHARDWRIGHT_API Account {
  /// One tensor, file, folder (with a closing slash) or config key. Entries with the same `why` are shown together.
  struct Entry {
    std::string name;
    std::string why;

    bool operator==(const Entry&) const = default;
  };

  /// Something that can be neither carried nor left out unasked. It stops a job before it writes, unless `--drop`
  /// names it. Jobs that only read go on.
  struct Objection {
    std::string name;
    std::string why;
    /// What else settles it, such as a flag.
    std::string works{};
  };

  std::vector<Entry> changed;
  std::vector<Entry> left_out;
  std::vector<Objection> objections;

  void change(std::string name, std::string why);
  /// Only on request, or for what is plainly no part of the model.
  void leave_out(std::string name, std::string why);
  void object(std::string name, std::string why, std::string works = {});
  void add(const Account& other);
};

}  // namespace shardwright
