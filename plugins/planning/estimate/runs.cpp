// estimate --table and --calibrate: a CSV of runs, estimated or fitted to.
#include <fmt/format.h>

#include <map>
#include <shardwright/text.hpp>
#include <shardwright/toml.hpp>

#include "cost/coverage.hpp"
#include "cost/runs/calibration.hpp"
#include "cost/shipped.hpp"
#include "estimate/parts.hpp"

namespace shardwright {
namespace {
using namespace cost;

RunTable::Defaults defaults_of(const Data& settings) {
  RunTable::Defaults defaults{.trainer = {}, .accepts_new_trainers = settings["estimate"].has("calibrate")};
  if (settings["training"].has("stack")) defaults.trainer = trainer_of(settings, default_trainer);
  return defaults;
}

/// Fitted figures are good for four digits at best.
Data rounded(Data value) {
  if (value.is_number() && !value.is_int()) return std::strtod(fmt::format("{:.4g}", value.as_real()).c_str(), nullptr);
  if (!value.is_table()) return value;
  Data::Table entries = value.as_table();
  for (auto& [key, entry] : entries) entry = rounded(entry);
  return entries;
}

/// A CSV has no room for it, so it is said once for each trainer.
void note_accuracy(const Session& session, const RunTable& table) {
  std::map<std::string, std::pair<const Trainer*, std::int64_t>> unchecked;
  for (const Run& run : table.runs()) {
    const Data accuracy = accuracy_of(*run.trainer, traits_of(run.placed.layout, run.training, run.estimator->model()));
    const bool is_outside =
        !accuracy["time"]["outside"].as_list().empty() || !accuracy["memory"]["outside"].as_list().empty();
    unchecked.try_emplace(run.trainer->name(), run.trainer, 0).first->second.second += is_outside ? 1 : 0;
  }
  for (const auto& [name, entry] : unchecked) {
    for (const std::string& line : split(accuracy_text(entry.first->checked()), '\n')) {
      if (!line.empty()) session.work().note(fmt::format("{}, {}", name, line));
    }
    if (entry.second > 0)
      session.work().note(fmt::format("{}, outside what was checked: {}", name, plural(entry.second, "row")));
  }
}

}  // namespace

Result estimate_table(const Session& session) {
  const RunTable table(session.settings()["estimate"].text("table"), session.registry(),
                       defaults_of(session.settings()), session.work());
  const Csv& csv = table.csv();
  std::vector<std::string> header = csv.header().cells;
  // A table that was estimated before has these already.
  const auto place = [&](const char* name) {
    if (csv.column(name) < csv.header().cells.size()) return csv.column(name);
    header.emplace_back(name);
    return header.size() - 1;
  };
  const std::array places{place("fits"), place("est_step_s"), place("est_peak_gib")};
  std::string text = csv.line_of(header);
  Data::List rows;
  for (const Csv::Row& row : csv.rows()) {
    session.work().advance(0);
    std::vector<std::string> cells = row.cells;
    cells.resize(header.size());
    if (rows.size() == table.runs().size() || table.runs()[rows.size()].row != &row) {
      text += csv.line_of(cells);
      continue;
    }
    const Run& run = table.runs()[rows.size()];
    const Estimate estimate = run.estimator->estimate(run.placed, run.training);
    const bool fits = estimate.verdict != Verdict::overflows;
    cells[places[0]] = fits ? "1" : "0";
    cells[places[1]] = csv.decimal(estimate.time.total());
    cells[places[2]] = csv.decimal(estimate.allocated() / gib);
    text += csv.line_of(cells);
    rows.push_back({{"fits", fits},
                    {"est_step_s", estimate.time.total()},
                    {"est_peak_gib", estimate.allocated() / gib},
                    {"layout", to_data(run.placed.layout)}});
  }
  note_accuracy(session, table);
  const Data& output = session.settings()["output"]["path"];
  if (!output.is_null()) session.write_file(output, text);
  return {.data = {{"rows", std::move(rows)}}, .text = output.is_null() ? text : ""};
}

Result calibrate_trainer(const Session& session) {
  const RunTable table(session.settings()["estimate"].text("calibrate"), session.registry(),
                       defaults_of(session.settings()), session.work());
  const Calibration calibration = calibrate(table, session.work());
  const Trainer& trainer = *table.runs().front().trainer;
  const bool is_shipped = trainer.file() == trainer_shelf.find(trainer.name(), {});
  Data fitted{{"extends", is_shipped ? trainer.name() : std::filesystem::absolute(trainer.file()).string()}};
  for (const auto& [key, value] : calibration.keys.as_table()) fitted.set(key, rounded(value));

  std::string errors;
  for (const std::string& line : split(accuracy_text(calibration.keys["checked"]), '\n')) {
    if (!line.empty()) errors += "# " + line + "\n";
  }
  const std::string text = errors + toml_text(fitted, TableStyle::dotted);
  const Data& output = session.settings()["output"]["path"];
  if (!output.is_null()) session.write_file(output, text);
  return {.data = {{"profile", std::move(fitted)}, {"rows", calibration.held_out}},
          .text = output.is_null() ? text : accuracy_text(calibration.keys["checked"])};
}

}  // namespace shardwright
