// StoredFile::job as text, for files that have no table of metadata to put it in.
#pragma once

#include <charconv>
#include <shardwright/format.hpp>
#include <string>

namespace shardwright {

inline constexpr std::string_view job_key = "shardwright_job";
/// A multiple of the alignment that torch gives its records.
inline constexpr std::int64_t job_label_bytes = 64;

/// Always of `job_label_bytes`, so that a file can be laid out before its job is known.
inline std::string job_label(const StoredFile& file) {
  std::string label = std::string(job_key) + " " + std::to_string(file.job.value_or(0));
  label.resize(job_label_bytes, ' ');
  return label;
}

/// Nothing if the text is no label.
inline std::optional<std::uint64_t> job_in_label(std::string_view text) {
  if (!text.starts_with(job_key) || std::ssize(text) != job_label_bytes) return std::nullopt;
  std::uint64_t job = 0;
  const bool is_number = std::from_chars(text.begin() + job_key.size() + 1, text.end(), job).ec == std::errc();
  return is_number ? std::optional(job) : std::nullopt;
}

}  // namespace shardwright
