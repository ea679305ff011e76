// balance --calibrate: layer sizes from the peaks of dry runs.
#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "balance/parts.hpp"
#include "pipeline/files/dry_runs.hpp"
#include "pipeline/files/yaml.hpp"

namespace shardwright {

Result calibrate(const Session& session) {
  using namespace pipeline;
  const Data& own = session.settings()["balance"];
  for (const char* key : {"layers", "export", "score", "svg", "average"}) {
    if (!own.has(key)) continue;
    throw Error(fmt::format("calibrating takes no `{}`", key),
                {.where = own[key].origin(), .works = "--calibrate FILE -o layers.json, then balance layers.json"});
  }
  const Data file = read_yaml_file(own.text("calibrate"));
  const LayerSizes fit = fit_layer_sizes(read_dry_runs(file, notes_of(session)));
  Data sizes{{"memory_parameter", fit.parameter_mb}};
  for (const auto& [kind, size] : fit.activation_mb) sizes.set(activation_key(kind), size);
  sizes.set("head", fit.head_mb);
  sizes.set("tail", fit.tail_mb);
  sizes.set("constant_memory", fit.constant_mb ? Data(*fit.constant_mb) : Data());

  std::vector<std::vector<std::string>> rows;
  std::vector<std::string> negative;
  for (const auto& [key, size] : sizes.as_table()) {
    rows.push_back({key, size.is_null() ? "not determined by these runs, so left in the other sizes"
                                        : fmt::format("{:.2f} MB", size.as_real())});
    if (!size.is_null() && size.as_real() < 0) negative.push_back(key);
  }
  Result result{
      .ok = negative.empty(),
      .data = {{"sizes", sizes}, {"negative", negative}, {"residual", fit.residual_mb}},
      .text = fmt::format("{}\nthe fit misses no peak by more than {:.2f} MB\n", aligned(rows), fit.residual_mb)};
  if (!result.ok) {
    result.text += fmt::format("not usable: {} came out negative; check the peaks, or add runs with other offsets\n",
                               join(negative, " and "));
  } else if (const Data& output = session.settings()["output"]["path"]; !output.is_null()) {
    session.write_file(output, layer_file_from(fit, file).json(2) + "\n");
  }
  return result;
}

}  // namespace shardwright
