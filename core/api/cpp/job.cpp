#include <fmt/format.h>

#include <shardwright/dtype.hpp>
#include <shardwright/job.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "api/cpp/disk_errors.hpp"
#include "api/cpp/hearing.hpp"
#include "base/account_text.hpp"
#include "base/parse.hpp"
#include "commands/commands.hpp"
#include "execute/joining.hpp"
#include "registry/blame.hpp"
#include "settings/settings.hpp"
#include "sharding/axes.hpp"
#include "storage/connections.hpp"
#include "storage/local.hpp"

namespace shardwright {
namespace fs = std::filesystem;

/// Settings as they were given. What a plugin's mean is known only once there is a host.
struct Given {
  Data settings;
  /// Empty for those set in code, or by flags.
  fs::path file;
};

namespace {

/// Processes that were given different jobs would exchange nonsense.
void require_same_job(ProcessGroup& processes, const std::string& command, const Data& settings) {
  const std::string own = Data{{"command", command}, {"mesh", settings["mesh"]}, {"output", settings["output"]}}.json();
  if (processes.broadcast(own) != own)
    throw Error("the processes were given different jobs",
                {.works = "one command line for all; or --runtime threads, to let each work alone"});
}

Result result_of(const std::string& command, const Context& context) {
  try {
    Result result = context.registry.get<Command>(command).run(Session(std::make_shared<const Context>(context)));
    if (result.data.is_null() && !result.text.empty()) result.data = Data::Table{};
    if (result.data.is_null() || result.data.is_table()) return result;
    throw std::logic_error("its result's data is no table");
  } catch (const Error&) {
    throw;
  } catch (...) {
    if (Ledger::of(context.registry).is_builtin(Command::category, command)) throw;
    throw Error(credit<Command>(context.registry, command) + ": " + current_failure());
  }
}

Result run_together(const std::string& command, const Context& context) {
  try {
    require_same_job(context.processes, command, context.settings);
    Result result;
    with_connections([&] { result = result_of(command, context); });
    // This is also where the others learn of a failure after the last exchange.
    const bool ok = context.processes.broadcast(result.ok ? "yes" : "no") == "yes";
    return context.processes.is_first() ? result : Result{.ok = ok};
  } catch (const fs::filesystem_error& problem) {
    throw as_error(problem);
  }
}

Result run_command(const Host& host, const std::string& command, const Data& settings, Callbacks callbacks,
                   Originals& originals) {
  const auto& chosen = host.registry().get<Command>(command);
  const bool may_work_alone = !contains(chosen.usage().takes, "runtime") || settings["output"].has("only_ranks");
  ProcessGroup processes(join_world(host.registry(), settings["runtime"], may_work_alone));
  if (!processes.is_first()) callbacks = {.cancelled = callbacks.cancelled, .preempted = callbacks.preempted};
  Hearing hearing(std::move(callbacks));
  Work work(thread_count(settings, processes.size()), hearing.callbacks());
  const CurrentWork current(&work);
  Account account;
  try {
    Result result = run_together(command, {host.registry(), settings, work, processes, originals, account});
    if (!result.data.is_table()) return result;
    if (chaining_of(chosen) == Chaining::writes) {
      result.data.set("account", to_data(account));
      hearing.tell(account);
    }
    result.data.set("notes", hearing.notes());
    return result;
  } catch (const Cancelled& problem) {
    processes.fail(problem.what());
    throw;
  } catch (const std::exception& problem) {
    processes.fail(problem.what());
    if (processes.is_first()) throw;
    throw EchoedError(problem.what());
  }
}

/// Throws for an unknown name, suggesting the nearest.
const std::string& known_command(const Registry& registry, const Data& name) {
  const std::vector<std::string> names = registry.names<Command>();
  if (contains(names, name.as_text())) return name.as_text();
  throw Error(fmt::format("unknown command `{}`", name.as_text()),
              {.where = name.origin(), .works = suggest(name.as_text(), names)});
}

struct Checked {
  Checked(const std::vector<Given>& all, const Options& options) {
    for (const auto& [settings, file] : all) {
      Data& kept = file.empty() ? overrides : from_file;
      kept = merged_settings(std::move(kept), checked_settings(settings, file.parent_path(), options));
      // So that --force cannot delete it.
      if (!file.empty()) kept.set("job_file", file.string());
    }
  }
  Data together() const { return merged_settings(from_file, overrides); }

  Data from_file;
  Data overrides;
};

struct Step {
  std::string command;
  Data settings;
};

/// Adds the changes that a step asked for, so that a comparison with the job's model allows for them.
Data with_changes_of(const Data& step, Data settings) {
  for (const char* key : {"drop", "keep", "allow_key"}) {
    for (const Data& item : step[key].as_list()) settings.set(key, Data(settings[key])).push(item);
  }
  Data changes;
  for (const char* key : {"set", "trim_vocab", "like"}) {
    if (step.has(key)) changes.set(key, step[key]);
  }
  Data output;
  if (step["output"].flag("dequantise")) output.set("dequantise", true);
  for (const char* key : {"quantise", "keep_plain"}) {
    if (step["output"].has(key)) output.set(key, step["output"][key]);
  }
  // Widening does not undo an earlier rounding.
  if (const Data& dtype = step["output"]["dtype"];
      !dtype.is_null() && (parse_dtype(dtype.as_text()) != DType::f32 || !settings["output"].has("dtype")))
    output.set("dtype", dtype);
  if (!output.is_null()) changes.set("output", std::move(output));
  return merged_settings(std::move(settings), changes);
}

bool repacks(const Data& settings) { return settings.has("like") || settings["output"].has("quantise"); }

/// Works out every step's settings before any step runs, so that a slip in the last is not found an hour in.
std::vector<Step> steps_of(const std::vector<Given>& given, const Registry& registry) {
  const Data whole = Checked(given, Options(registry)).together();
  const Data::List& listed = whole["steps"].as_list();
  if (listed.empty())
    throw Error("the job lists no steps",
                {.where = whole.text("job_file"), .works = R"(steps = ["plan", "split", "check"])"});
  std::vector<Step> steps;
  Data last_output;
  Data asked;
  // Plain weights do not show how a quantisation may have rounded them.
  bool is_unpacked = false;
  for (const Data& step : listed) {
    const std::string& name = known_command(registry, step["command"]);
    if (name == "run") throw Error("`run` cannot be a step", {.where = step.origin()});
    const Chaining chaining = chaining_of(registry.get<Command>(name));
    const Checked checked(given, Options(registry, name));
    const auto& [from_file, overrides] = checked;
    const Data own = checked.together()["steps"].as_list()[steps.size()]["settings"];
    // A step's own mesh is a whole layout, not a change to the job's.
    Data settings = merged_settings(
        merged_settings(own.has("mesh") ? without(from_file, {"mesh", "pipeline"}) : from_file, own), overrides);
    if (!last_output.is_null() && !own.has("model")) {
      // A quantised model computes something else than its source, so only `check` can compare the two.
      const bool is_comparable = !repacks(with_changes_of(asked, settings)) || (name == "check" && !is_unpacked);
      if (chaining == Chaining::compares && is_comparable && !settings.has("against"))
        settings.set("against", settings["model"]);
      settings.set("model", {{"name", last_output}, {"base", ""}, {"is_output", true}, {"settings", own}});
      // That output is already cut and changed as the job says.
      if (!own.has("mutator") && name != "check") settings = without(settings, {"mutator"});
      if (chaining == Chaining::compares) settings = with_changes_of(asked, std::move(settings));
      if (chaining != Chaining::writes && !own.has("mesh")) {
        Data::Table sizes = settings["mesh"].as_table();
        std::erase_if(sizes, [](const Data::Entry& axis) { return !cuts_no_weights(axis.first); });
        settings = without(settings, {"pipeline", "patterns", "rule", "strategy"});
        settings.set("mesh", std::move(sizes));
      }
    }
    if (chaining == Chaining::writes) {
      const Data& path = settings["output"]["path"];
      if (path.is_null() || path == last_output) {
        throw Error(fmt::format("the step `{}` needs an output of its own", name),
                    {.where = step.origin(),
                     .works = fmt::format(R"({}the step as {{ command = "{}", output.path = "step-{}" }})",
                                          path.is_null() ? "`path` under [output], or " : "", name, steps.size() + 1)});
      }
      last_output = path;
      if (own.has("model")) asked = {};
      is_unpacked =
          !steps.empty() && !own.has("model") && !repacks(own) && (is_unpacked || own["output"].flag("dequantise"));
      asked = with_changes_of(own, std::move(asked));
    }
    require_writable_scheme(registry, settings["output"].text("path"));
    steps.push_back({name, std::move(settings)});
  }
  return steps;
}

}  // namespace

struct Job::State {
  std::vector<Given> given;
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
  state_->given.push_back({read_toml_file(path), path});
}

void Job::set(const Data& settings) {
  checked_settings(settings, {});
  state_->given.push_back({settings, {}});
}

Data Job::settings() const { return Checked(state_->given, {}).together(); }

Data Job::settings(const Host& host, const std::string& command) const {
  return Checked(state_->given, Options(host.registry(), command)).together();
}

HostOptions Job::host_options() const {
  // The rest is checked once there is a host, which can say where a misplaced key of a plugin belongs.
  std::vector<Given> given;
  for (const auto& [settings, file] : state_->given) given.push_back({{{"plugins", settings["plugins"]}}, file});
  const Data plugins = Checked(given, {}).together()["plugins"];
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
  if (known_command(host.registry(), command_name) != "run") {
    const Data own = settings(host, command_name);
    require_writable_scheme(host.registry(), own["output"].text("path"));
    return run_command(host, command_name, own, callbacks, sources);
  }

  Result all;
  Data results;
  Data::List notes;
  for (const Step& step : steps_of(state_->given, host.registry())) {
    // No step may replace what the job started from, though it reads only an earlier step's output.
    Originals originals = sources.unwatched();
    Result result = run_command(host, step.command, step.settings, callbacks, originals);
    if (!step.settings["model"].flag("is_output")) sources = std::move(originals);
    all.ok = result.ok;
    all.text += result.text;
    if (!result.data.is_null()) {
      if (callbacks.step) callbacks.step(step.command, result);
      for (const Data& note : result.data["notes"].as_list()) notes.push_back(note);
      results.push({{"command", step.command}, {"result", std::move(result.data)}});
    }
    if (!all.ok) break;
  }
  if (!results.is_null()) all.data = {{"ok", all.ok}, {"steps", std::move(results)}, {"notes", std::move(notes)}};
  return all;
}

}  // namespace shardwright
