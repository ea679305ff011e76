#include "report/page.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>

namespace shardwright::report {
namespace {

constexpr std::string_view style = R"(
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1240px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.45em; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin: 1.6em 0 .5em; border-bottom: 1px solid #d7dce2 }
figure { margin: .5em 0 }
figure svg { max-width: 100%; height: auto }
pre { background: #f3f5f7; padding: .7em 1em; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .2em .8em; text-align: left; border-bottom: 1px solid #e6e9ed; overflow-wrap: anywhere }
td[data-key] { text-align: right; white-space: nowrap }
td svg { display: block }
th button { all: unset; cursor: pointer; font-weight: 600; white-space: nowrap }
th button:focus-visible { outline: 2px solid #2166ac }
th[aria-sort=ascending] button::after { content: " ▲" }
th[aria-sort=descending] button::after { content: " ▼" }
tbody tr:hover { background: #f3f5f7 }
)";

constexpr std::string_view script = R"(
for (const name of document.querySelectorAll("th")) name.onclick = () => {
  const sign = name.ariaSort === "ascending" ? -1 : 1;
  for (const other of name.parentNode.cells) other.ariaSort = null;
  name.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = name.closest("table").tBodies[0];
  const order = (a, b) =>
    a.dataset.key ? a.dataset.key - b.dataset.key : a.textContent.localeCompare(b.textContent, "en", {numeric: true});
  body.append(...[...body.rows].sort((a, b) => sign * order(a.cells[name.cellIndex], b.cells[name.cellIndex])));
};
)";

}  // namespace

Cell::Cell(const std::string& words) : content{as_markup(words)} {}
Cell::Cell(const std::string& words, double number) : content{as_markup(words)}, key(number) {}

Page::Page(const std::string& title) : title_(as_markup(title)) {}

void Page::heading(const std::string& text) { body_ += fmt::format("<h2>{}</h2>\n", as_markup(text)); }
void Page::paragraph(const std::string& text) { body_ += fmt::format("<p>{}</p>\n", as_markup(text)); }
void Page::listing(const std::string& text) { body_ += fmt::format("<pre>{}</pre>\n", as_markup(text)); }
void Page::figure(const Markup& picture) { body_ += fmt::format("<figure>{}</figure>\n", picture.text); }

void Page::table(const std::vector<std::string>& columns, const std::vector<std::vector<Cell>>& rows) {
  body_ += "<table>\n<thead><tr>";
  for (const std::string& name : columns) body_ += fmt::format("<th><button>{}</button></th>", as_markup(name));
  body_ += "</tr></thead>\n<tbody>\n";
  for (const std::vector<Cell>& row : rows) {
    body_ += "<tr>";
    for (const Cell& cell : row)
      body_ +=
          fmt::format("<td{}>{}</td>", cell.key ? fmt::format(R"( data-key="{}")", *cell.key) : "", cell.content.text);
    body_ += "</tr>\n";
  }
  body_ += "</tbody>\n</table>\n";
}

std::string Page::html() const {
  return fmt::format(R"(<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{0}</title>
<style>{1}</style>
</head>
<body>
<h1>{0}</h1>
{2}<script>{3}</script>
</body>
</html>
)",
                     title_, style, body_, script);
}

}  // namespace shardwright::report
