// Drawing in SVG. All text is escaped here.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <shardwright/text.hpp>
#include <string>

namespace shardwright::report {

inline constexpr const char* warning_colour = "#b3261e";

/// 1, 2 or 5 times a power of ten, giving up to ten ticks.
inline double tick_step(double span) {
  const double power = std::pow(10, std::floor(std::log10(span / 10)));
  for (const double factor : {1, 2, 5}) {
    if (span / (power * factor) <= 10) return power * factor;
  }
  return power * 10;
}

/// A `style` is attributes, each after a space. A `hint` is shown on hovering.
class Canvas {
 public:
  void text(double x, double y, std::string_view words, std::string_view style = "") {
    body_ += fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\"{}>{}</text>\n", x, y, style, as_markup(words));
  }

  void box(double x, double y, double width, double height, std::string_view colour, std::string_view hint = "",
           double opacity = 1) {
    shape("rect",
          fmt::format(R"(x="{:.2f}" y="{:g}" width="{:.2f}" height="{:g}" fill="{}"{})", x, y, width, height, colour,
                      opacity < 1 ? fmt::format(R"( opacity="{:.2f}")", opacity) : ""),
          hint);
  }

  void dot(double x, double y, std::string_view colour, std::string_view hint) {
    shape("circle", fmt::format(R"(cx="{:.1f}" cy="{:.1f}" r="5" fill="{}" opacity=".8")", x, y, colour), hint);
  }

  // These take SVG's path data.
  void area(std::string_view path, std::string_view colour) {
    shape("path", fmt::format(R"(d="{}Z" fill="{}")", path, colour));
  }
  void grid_line(std::string_view path) { shape("path", fmt::format(R"(d="{}" stroke="#e0e4e9")", path)); }
  void limit_line(std::string_view path) {
    shape("path", fmt::format(R"(d="{}" stroke="{}" stroke-dasharray="4 3")", path, warning_colour));
  }

  /// To put in a page.
  std::string figure(double width, double height) const {
    return fmt::format(R"(<svg width="{0}" height="{1}" viewBox="0 0 {0} {1}" font-size="12">{2}</svg>)", width, height,
                       body_);
  }
  /// A file of its own.
  std::string document(double width, double height) const {
    return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
                       R"(font-family="sans-serif" font-size="12">)"
                       "\n"
                       R"(<rect width="{0}" height="{1}" fill="white"/>)"
                       "\n{2}</svg>\n",
                       width, height, body_);
  }

 private:
  void shape(std::string_view tag, std::string_view attributes, std::string_view hint = "") {
    body_ += hint.empty() ? fmt::format("<{} {}/>\n", tag, attributes)
                          : fmt::format("<{0} {1}><title>{2}</title></{0}>\n", tag, attributes, as_markup(hint));
  }

  std::string body_;
};

}  // namespace shardwright::report
