// A table of comma-separated values, as programs write it and as spreadsheets save it.
#pragma once

#include <filesystem>
#include <shardwright/data.hpp>
#include <string>
#include <vector>

namespace shardwright::cost {

class Csv {
 public:
  static constexpr std::int64_t max_bytes = 16 << 20;

  struct Row {
    std::size_t line = 0;
    std::vector<std::string> cells;
  };

  /// The header is the first line that names all the `landmarks`, and shows whether commas, semicolons or tabs part
  /// the cells. Lines before it, empty rows and repeats of it are left out.
  Csv(const std::filesystem::path& file, const std::vector<std::string>& landmarks);

  /// As they were written.
  const Row& header() const { return header_; }
  const std::vector<Row>& rows() const { return rows_; }
  /// Names are matched in any letter case, and with a space or a hyphen for an underscore. The count of columns if
  /// there is none.
  std::size_t column(std::string_view name) const;

  /// Such as "runs.csv:7".
  std::string place(const Row& row) const;
  /// These know their line and column, and are null for an empty cell or an absent column.
  Data text(const Row& row, std::string_view name) const;
  /// An integer if it is whole. A `k` multiplies by 1,024.
  Data number(const Row& row, std::string_view name) const;

  /// One line, parted as the file was. A cell that a spreadsheet would run as a formula gets a quote mark in front.
  std::string line_of(const std::vector<std::string>& cells) const;
  /// With the decimal mark that goes with the separator.
  std::string decimal(double value) const;

 private:
  std::string file_;
  char separator_ = ',';
  Row header_;
  std::vector<std::string> names_;
  std::vector<Row> rows_;
};

}  // namespace shardwright::cost
