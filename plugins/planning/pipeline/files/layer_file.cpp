#include "pipeline/files/layer_file.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "pipeline/files/figures.hpp"

namespace shardwright::pipeline {
namespace {

struct KindKeys {
  const char* activation;
  const char* time;
  const char* coefficient;
};

constexpr ByKind<KindKeys> keys_of{{{
    {"memory_activation", "backward_time", "backward_coef"},
    {"memory_select_rec", "select_rec_time", "select_rec_coef"},
    {"memory_select_comm", "select_comm_time", "select_comm_coef"},
    {"memory_both_comm_select", "both_comm_select_time", "both_comm_select_coef"},
    {"memory_recompute", "recompute_time", "recompute_coef"},
}}};

double figure_or(const Data& entry, std::string_view key, double otherwise) {
  return entry.has(key) ? figure_from(entry[key]) : otherwise;
}

/// Other tools add keys of their own, so those pass. But a misspelt one would silently take a kind away.
void warn_of_unknown_keys(const Data& entry, const Warn& warn) {
  std::vector<std::string> known{"name", "type", "model_name", "nb_layer", "time", "forward_time", "memory_parameter"};
  for (const KindKeys& keys : keys_of.values) known.insert(known.end(), {keys.activation, keys.time, keys.coefficient});
  for (const auto& [key, value] : entry.as_table()) {
    if (contains(known, key)) continue;
    const std::string close = nearest(key, known);
    warn(fmt::format("{} is not read{}", value.origin(), close.empty() ? "" : "; did you mean `" + close + "`?"));
  }
}

double backward_time(const Data& entry, Recompute kind) {
  const double extra = figure_or(entry, keys_of[kind].coefficient, default_extra_backward(kind));
  const double stated = figure_or(entry, keys_of[kind].time, 0);
  return stated > 0 ? stated : (1 + extra) * 2 * figure_from(entry.at("time"));
}

Body read_body(const Data& entry, bool twice_forward, const Warn& warn) {
  const double time = figure_from(entry.at("time"));
  Body body{.name = entry.at("name").as_text(),
            .layers = count_from(entry.at("nb_layer"), 0),
            .forward_time = figure_or(entry, "forward_time", time),
            .parameter_mb = figure_from(entry.at("memory_parameter")),
            .recompute = {}};
  const double plain = backward_time(entry, Recompute::none);
  const bool is_stated = figure_or(entry, "backward_time", 0) > 0 || figure_or(entry, "backward_coef", 0) > 0;
  const double correction = is_stated && !twice_forward ? 0 : 2 * body.forward_time - plain;
  for (const Recompute kind : recompute_kinds) {
    const double backward = backward_time(entry, kind);
    const Data& activation = entry[keys_of[kind].activation];
    if (activation.is_null()) continue;
    const std::string oddity =
        fmt::format("`{}` has a shorter backward with `{}` ({:g}) than with no recomputation ({:g})", body.name,
                    name_of(kind), backward, plain);
    const std::string remedy = fmt::format("a measured `{}`", keys_of[kind].time);
    if (backward + correction < 0) throw Error(oddity, {.where = entry.origin(), .works = remedy});
    if (backward < plain) warn(oddity + "; give it " + remedy);
    body.recompute.costs[kind] = {figure_from(activation), backward + correction};
  }
  if (body.recompute.costs.empty()) entry.at(activation_key(Recompute::none));
  return body;
}

void add_end(EndLayer& end, const Data& entry) {
  const double time = figure_from(entry.at("time"));
  if (entry.has("nb_layer")) count_from(entry["nb_layer"], 0);
  end.forward_time += time;
  end.backward_time += 2 * time;
  end.parameter_mb += figure_from(entry.at("memory_parameter"));
}

}  // namespace

std::string_view activation_key(Recompute kind) { return keys_of[kind].activation; }

Problem read_layers(const Data& file, bool twice_forward, const Warn& warn) {
  const Data& entries = file.at("layers_description");
  if (std::ssize(entries.as_list()) > max_layers + 2)
    throw Error(fmt::format("there are more than {} body entries", max_layers), {.where = entries.origin()});
  Problem problem;
  for (const Data& entry : entries.as_list()) {
    warn_of_unknown_keys(entry, warn);
    const std::string type = lower(entry.at("type").as_text());
    if (type == "head" || type == "tail") {
      add_end(type == "head" ? problem.head : problem.tail, entry);
      continue;
    }
    if (type != "body") {
      throw Error(fmt::format("unknown type {}", entry["type"].json()),
                  {.where = entry["type"].origin(), .works = "HEAD, BODY or TAIL"});
    }
    Body body = read_body(entry, twice_forward, warn);
    if (std::ranges::count(problem.bodies, body.name, &Body::name) > 0) {
      throw Error(fmt::format("two bodies are named `{}`", body.name),
                  {.where = entry["name"].origin(), .cause = "a plan lists its counts by name"});
    }
    problem.bodies.push_back(std::move(body));
  }
  if (problem.bodies.empty()) throw Error("no entry has the type BODY", {.where = entries.origin()});
  return problem;
}

Problem mean_layers(const std::vector<Problem>& profiles, const Warn& warn) {
  Problem mean = profiles.front();
  const auto same_layers = [](const Body& a, const Body& b) { return a.name == b.name && a.layers == b.layers; };
  for (const Problem& other : profiles) {
    if (std::ranges::equal(mean.bodies, other.bodies, same_layers)) continue;
    throw Error("the profiles to average are of different models",
                {.works = "files whose BODY entries have the same `name` and `nb_layer`, in the same order"});
  }
  const auto mean_of = [&](const auto& figure) {
    double sum = 0;
    for (const Problem& profile : profiles) sum += figure(profile);
    return sum / static_cast<double>(profiles.size());
  };
  for (const auto end : {&Problem::head, &Problem::tail}) {
    for (const auto field : {&EndLayer::forward_time, &EndLayer::backward_time, &EndLayer::parameter_mb})
      mean.*end.*field = mean_of([&](const Problem& profile) { return profile.*end.*field; });
  }
  for (std::size_t b = 0; b < mean.bodies.size(); ++b) {
    Body& body = mean.bodies[b];
    for (const auto field : {&Body::forward_time, &Body::parameter_mb})
      body.*field = mean_of([&](const Problem& profile) { return profile.bodies[b].*field; });
    std::vector<RecomputeProfile> kinds;
    for (const Problem& profile : profiles) kinds.push_back(profile.bodies[b].recompute);
    body.recompute = mean_profile(kinds, [&](const std::string& text) { warn("in `" + body.name + "`, " + text); });
  }
  return mean;
}

}  // namespace shardwright::pipeline
