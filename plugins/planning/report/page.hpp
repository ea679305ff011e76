// One HTML page that needs no other file. All text is escaped here, so callers pass names as they are.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace shardwright::report {

/// HTML or SVG that is safe to put in a page as it is.
struct Markup {
  std::string text;
};

struct Cell {
  Cell(const char* words) : Cell(std::string(words)) {}
  Cell(const std::string& words);
  /// It sorts by `number`.
  Cell(const std::string& words, double number);
  Cell(Markup picture) : content(std::move(picture)) {}

  Markup content;
  std::optional<double> key;
};

class Page {
 public:
  explicit Page(const std::string& title);

  void heading(const std::string& text);
  void paragraph(const std::string& text);
  /// Keeps its lines and spaces.
  void listing(const std::string& text);
  void figure(const Markup& picture);
  /// A click on a column's name sorts by it.
  void table(const std::vector<std::string>& columns, const std::vector<std::vector<Cell>>& rows);

  std::string html() const;

 private:
  std::string title_;
  std::string body_;
};

}  // namespace shardwright::report
