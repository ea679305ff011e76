#include <fmt/format.h>

#include <shardwright/dtype.hpp>
#include <shardwright/job.hpp>

#include "api/cpp/disk_errors.hpp"
#include "api/cpp/hearing.hpp"
#include "base/account_text.hpp"
#include "base/file.hpp"
#include "base/parse.hpp"
#include "base/tables.hpp"
#include "base/text.hpp"
#include "commands/commands.hpp"
#include "execute/joining.hpp"
#include "job/settings.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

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
    return context.team.is_first() ? result : Result{.ok = ok};
  } catch (const fs::filesystem_error& problem) {
    throw as_error(problem);
  }
}

Result run_command(const Host& host, const Command& command, const Data& settings, Callbacks callbacks,
                   Originals& originals) {
  const bool may_work_alone = !contains(command.options, "runtime") || settings["output"].has("only_ranks");
  Team team(join_world(host.registry(), settings["runtime"], may_work_alone));
  if (!team.is_first()) callbacks = {.cancelled = callbacks.cancelled, .preempted = callbacks.preempted};
  Hearing hearing(std::move(callbacks));
  Work work(thread_count(settings, team.size()), hearing.callbacks());
  Account account;
  try {
    Result result = run_together(command, {host.registry(), settings, work, team, originals, account});
    if (!result.data.is_table()) return result;
    if (command.chaining == Chaining::writes) {
      result.data.set("account", to_data(account));
      hearing.tell(account);
    }
    result.data.set("notes", hearing.notes());
    return result;
  } catch (const Cancelled& problem) {
    team.fail(problem.what());
    throw;
  } catch (const std::exception& problem) {
    team.fail(problem.what());
    if (team.is_first()) throw;
    throw EchoedError(problem.what());
  }
}

struct Step {
  const Command* command;
  Data settings;
};

/// Adds the changes that a step asked for, so that a comparison with the job's model allows for them.
Data with_changes_of(const Data& step, Data settings) {
  for (const char* key : {"drop", "keep", "allow_key"}) {
    for (const Data& item : step[key].as_list()) settings.set(key, Data(settings[key])).push(item);
  }
  Data changes;
  for (const char* key : {"set", "trim_vocab"}) {
    if (step.has(key)) changes.set(key, step[key]);
  }
  Data output;
  if (step["output"].flag("dequantise")) output.set("dequantise", true);
  // Widening does not undo an earlier rounding.
  if (const Data& dtype = step["output"]["dtype"];
      !dtype.is_null() && (parse_dtype(dtype.as_text()) != DType::f32 || !settings["output"].has("dtype")))
    output.set("dtype", dtype);
  if (!output.is_null()) changes.set("output", std::move(output));
  return merged_settings(std::move(settings), changes);
}

/// Works out every step's settings before any step runs, so that a slip in the last is not found an hour in.
std::vector<Step> steps_of(const Data& from_file, const Data& overrides, const fs::path& file) {
  const Data listed = overrides.has("steps") ? overrides["steps"] : from_file["steps"];
  if (listed.as_list().empty())
    throw Error("the job lists no steps", {.where = file.string(), .works = R"(steps = ["plan", "split", "check"])"});
  std::vector<Step> steps;
  Data last_output;
  Data asked;
  for (const Data& step : listed.as_list()) {
    const Command& chosen = command(step["command"]);
    if (chosen.run == nullptr) throw Error("`run` cannot be a step", {.where = step.origin()});
    const Data& own = step["settings"];
    // A step's own mesh is a whole layout, not a change to the job's.
    Data settings = merged_settings(
        merged_settings(own.has("mesh") ? without(from_file, {"mesh", "pipeline"}) : from_file, own), overrides);
    if (!last_output.is_null() && !own.has("model")) {
      if (chosen.chaining == Chaining::compares && !settings.has("against")) settings.set("against", settings["model"]);
      settings.set("model", {{"name", last_output}, {"base", ""}, {"is_output", true}, {"settings", own}});
      // That output is already cut and changed as the job says.
      if (!own.has("mutator") && chosen.name != "check") settings = without(settings, {"mutator"});
      if (chosen.chaining == Chaining::compares) settings = with_changes_of(asked, std::move(settings));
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
        throw Error(
            fmt::format("the step `{}` needs an output of its own", chosen.name),
            {.where = step.origin(),
             .works = fmt::format(R"({}the step as {{ command = "{}", output.path = "step-{}" }})",
                                  path.is_null() ? "`path` under [output], or " : "", chosen.name, steps.size() + 1)});
      }
      last_output = path;
      if (own.has("model")) asked = {};
      asked = with_changes_of(own, std::move(asked));
    }
    steps.push_back({&chosen, std::move(settings)});
  }
  return steps;
}

}  // namespace

struct Job::State {
  Data from_file;
  Data overrides;
};

Job::Job() : state_(std::make_unique<State>()) {}
Job::Job(const Job& other) : state_(std::make_unique<State>(*other.state_)) {}
Job::~Job() = default;

Job& Job::operator=(const Job& other) {
  if (this != &other) *state_ = *other.state_;
  return *this;
}

void Job::load(const fs::path& file) {
  const fs::path path = typed_path(file, {});
  state_->from_file = merged_settings(state_->from_file, checked_settings(read_toml_file(path), path.parent_path()));
  // So that --force cannot delete it.
  state_->from_file.set("job_file", path.string());
}

void Job::set(const Data& settings) {
  state_->overrides = merged_settings(state_->overrides, checked_settings(settings, {}));
}

Data Job::settings() const { return merged_settings(state_->from_file, state_->overrides); }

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
  Originals sources;
  if (const Command& chosen = command(command_name); chosen.run != nullptr)
    return run_command(host, chosen, settings(), callbacks, sources);
  Result all;
  Data results;
  Data::List notes;
  for (const Step& step : steps_of(state_->from_file, state_->overrides, state_->from_file.text("job_file"))) {
    // No step may replace what the job started from, though it reads only an earlier step's output.
    Originals originals = sources.unwatched();
    Result result = run_command(host, *step.command, step.settings, callbacks, originals);
    if (!step.settings["model"].flag("is_output")) sources = std::move(originals);
    all.ok = result.ok;
    all.text += result.text;
    if (!result.data.is_null()) {
      if (callbacks.step) callbacks.step(std::string(step.command->name), result);
      for (const Data& note : result.data["notes"].as_list()) notes.push_back(note);
      results.push({{"command", step.command->name}, {"result", std::move(result.data)}});
    }
    if (!all.ok) break;
  }
  if (!results.is_null()) all.data = {{"ok", all.ok}, {"steps", std::move(results)}, {"notes", std::move(notes)}};
  return all;
}

}  // namespace shardwright
