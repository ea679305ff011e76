// A TOML file that describes something, read when it is first needed. A host has hundreds, and a job uses a few.
#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <shardwright/data.hpp>

#include "base/parse.hpp"

namespace shardwright {

class Description {
 public:
  /// `check` throws for contents that are of no use.
  Description(std::filesystem::path file, void (*check)(const Data&)) : file_(std::move(file)), check_(check) {}

  const std::filesystem::path& file() const { return file_; }

  /// Any thread may call it.
  const Data& get() const {
    const std::lock_guard lock(mutex_);
    if (!contents_) {
      Data contents = read_toml_file(file_);
      check_(contents);
      contents_ = std::move(contents);
    }
    return *contents_;
  }

 private:
  std::filesystem::path file_;
  void (*check_)(const Data&);
  mutable std::mutex mutex_;
  mutable std::optional<Data> contents_;
};

}  // namespace shardwright
