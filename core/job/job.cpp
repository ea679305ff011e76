#include <fmt/format.h>

#include <shardwright/job.hpp>

#include "base/file.hpp"
#include "base/parallel.hpp"
#include "base/parse.hpp"
#include "base/text.hpp"
#include "job/command.hpp"
#include "job/options.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t default_max_threads = 16;
constexpr std::int64_t max_threads = 1024;

/// The runtime that the job names. Else its launcher's if it asks for "auto", else one that needs no launcher.
std::unique_ptr<World> join_world(const Registry& registry, const Data& chosen) {
  const bool detects = chosen == Data("auto");
  if (!chosen.is_null() && !detects) return registry.get<Runtime>(chosen.as_text(), chosen.origin()).join();
  for (const auto wanted : {Runtime::Readiness::launched, Runtime::Readiness::always}) {
    if (wanted == Runtime::Readiness::launched && !detects) continue;
    for (const std::string& name : registry.names<Runtime>()) {
      if (const auto& runtime = registry.get<Runtime>(name); runtime.readiness() == wanted) return runtime.join();
    }
  }
  return nullptr;
}

/// Processes that were given different jobs would exchange nonsense.
void require_same_job(Team& team, const Command& command, const Data& settings) {
  const std::string own =
      Data{{"command", command.name}, {"mesh", settings["mesh"]}, {"output", settings["output"]}}.json();
  if (team.broadcast(own) != own)
    throw Error("the processes were given different jobs",
                {.works = "one command line for all; or --runtime threads, to let each work alone"});
}

Result run_together(const Command& command, const Context& context) {
  try {
    require_same_job(context.team, command, context.settings);
    Result result = command.run(context);
    // This is also where the others learn of a failure after the last exchange.
    const bool ok = context.team.broadcast(result.ok ? "yes" : "no") == "yes";
    return context.team.is_first() ? result : Result{.ok = ok, .is_first_process = false};
  } catch (const fs::filesystem_error& problem) {
    throw Error(fmt::format("cannot use {}", problem.path1().string()), {.cause = problem.code().message()});
  }
}

Result run_command(const Host& host, const Command& command, const Data& settings, Callbacks callbacks) {
  Team team(join_world(host.registry(), settings["runtime"]));
  if (!team.is_first()) callbacks = {.cancelled = callbacks.cancelled};
  Work work(thread_count(settings, team.size()), callbacks);
  try {
    return run_together(command, {host, settings, work, team});
  } catch (const Cancelled& problem) {
    team.fail(problem.what());
    throw;
  } catch (const std::exception& problem) {
    team.fail(problem.what());
    if (team.is_first()) throw;
    throw EchoedError(problem.what());
  }
}

Data without(const Data& table, std::initializer_list<std::string_view> keys) {
  Data::Table rest = table.as_table();
  std::erase_if(rest, [&](const Data::Entry& entry) { return contains(keys, entry.first); });
  return rest;
}

struct Step {
  const Command* command;
  Data settings;
};

/// Works out every step's settings before any step runs, so that a slip in the last is not found an hour in.
std::vector<Step> steps_of(const Data& from_file, const Data& overrides, const fs::path& file) {
  const Data listed = overrides.has("steps") ? overrides["steps"] : from_file["steps"];
  if (listed.as_list().empty())
    throw Error("the job lists no steps", {.where = file.string(), .works = R"(steps = ["plan", "split", "check"])"});
  std::vector<Step> steps;
  Data last_output;
  for (const Data& step : listed.as_list()) {
    const Command& chosen = command(step["command"]);
    if (chosen.run == nullptr) throw Error("`run` cannot be a step", {.where = step.origin()});
    const Data& own = step["settings"];
    // A step's own mesh is a whole layout, not a change to the job's.
    Data settings = merged_settings(
        merged_settings(own.has("mesh") ? without(from_file, {"mesh", "pipeline"}) : from_file, own), overrides);
    if (!last_output.is_null() && !own.has("model")) {
      if (chosen.chaining == Chaining::compares && !settings.has("against")) settings.set("against", settings["model"]);
      settings.set("model", {{"name", last_output}, {"base", ""}, {"is_output", true}});
      // That output is already cut and changed as the job says.
      if (!own.has("mutator")) settings = without(settings, {"mutator"});
      if (chosen.chaining != Chaining::writes && !own.has("mesh")) {
        Data::Table sizes = settings["mesh"].as_table();
        std::erase_if(sizes, [](const Data::Entry& axis) { return !cuts_no_weights(axis.first); });
        settings = without(settings, {"pipeline", "patterns", "rule"});
        settings.set("mesh", std::move(sizes));
      }
    }
    if (chosen.chaining == Chaining::writes) {
      const Data& path = settings["output"]["path"];
      if (path.is_null() || path == last_output) {
        throw Error(fmt::format("the step `{}` needs an output of its own", chosen.name),
                    {.where = step.origin(),
                     .works = fmt::format(
                         R"(`path` under [output], or the step as {{ command = "{}", output.path = "out/next" }})",
                         chosen.name)});
      }
      last_output = path;
    }
    steps.push_back({&chosen, std::move(settings)});
  }
  return steps;
}

}  // namespace

std::size_t thread_count(const Data& settings, std::size_t processes) {
  const auto usual =
      static_cast<std::int64_t>(std::clamp<std::size_t>(available_cores() / processes, 1, default_max_threads));
  return static_cast<std::size_t>(std::min(settings.integer("threads", usual), max_threads));
}

void Job::load(const fs::path& file) {
  from_file_ = merged_settings(from_file_, checked_settings(read_toml_file(file), file.parent_path()));
  // So that --force cannot delete it.
  from_file_.set("job_file", file.string());
}

void Job::set(const Data& settings) { overrides_ = merged_settings(overrides_, checked_settings(settings, {})); }

Data Job::settings() const { return merged_settings(from_file_, overrides_); }

HostOptions Job::host_options() const {
  const Data plugins = settings()["plugins"];
  HostOptions options;
  for (const Data& path : plugins["paths"].as_list()) {
    if (!fs::exists(path.as_text()))
      throw Error(fmt::format("cannot find the plugin {}", path.as_text()), {.where = path.origin()});
    options.paths.emplace_back(path.as_text());
  }
  if (plugins.has("load")) options.load = plugins["load"].as_texts();
  return options;
}

Result Job::run(const Host& host, const std::string& command_name, const Callbacks& callbacks) const {
  if (const Command& chosen = command(command_name); chosen.run != nullptr)
    return run_command(host, chosen, settings(), callbacks);
  Result all;
  Data results;
  for (const Step& step : steps_of(from_file_, overrides_, from_file_.text("job_file"))) {
    Result result = run_command(host, *step.command, step.settings, callbacks);
    if (callbacks.step && result.is_first_process) callbacks.step(std::string(step.command->name), result);
    results.push({{"command", step.command->name}, {"result", std::move(result.data)}});
    all.text += result.text;
    all.ok = result.ok;
    all.is_first_process = result.is_first_process;
    if (!all.ok) break;
  }
  all.data = {{"ok", all.ok}, {"steps", std::move(results)}};
  return all;
}

}  // namespace shardwright
