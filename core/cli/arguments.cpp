#include "cli/arguments.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "cli/completion.hpp"
#include "commands/describe.hpp"

namespace shardwright::cli {
namespace {

std::string long_name(const Data& option) { return split(option.text("flag"), ',').back(); }

Data integer(const std::string& text, const std::string& flag) {
  std::int64_t value = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (status != std::errc{} || *end != 0)
    throw Error(fmt::format("expected a whole number, found `{}`", text), {.where = flag});
  Data data = value;
  data.set_origin(flag);
  return data;
}

Data real(const std::string& text, const std::string& flag) {
  double value = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (status != std::errc{} || *end != 0)
    throw Error(fmt::format("expected a number, found `{}`", text), {.where = flag});
  return value;
}

Data value_of(const Data& option, const std::vector<std::string>& words) {
  const std::string type = option.text("type");
  const std::string flag = long_name(option);
  Data value = words.back();
  if (type == "flag") value = !flag.starts_with("--no-");
  if (type == "toggle") value = words.back() != "false";
  // The job reads a count such as 8k.
  if (type == "count" && !lower(words.back()).ends_with('k')) value = integer(words.back(), flag);
  if (type == "real") value = real(words.back(), flag);
  if (type == "paths" || type == "texts") value = words;
  if (type == "numbers") {
    value = Data::List{};
    for (const std::string& word : split(words.back(), ',')) value.push(integer(word, flag));
  }
  if (flag.starts_with('-')) value.set_origin(flag);
  return value;
}

void add_options(CLI::App& command, const Data& description) {
  command.allow_extras();
  command.get_formatter()->column_width(26);
  if (command.get_name() == "run") command.add_option("JOB", "a job file (TOML)")->type_name("");
  for (const Data& option : description["options"].as_list()) {
    const std::string flag = option.text("flag");
    const std::string help = option.text("help");
    if (const std::string type = option.text("type"); type == "flag" || type == "toggle") {
      command.add_flag(type == "flag" ? flag : fmt::format("{},!--no-{}", flag, flag.substr(2)), help)
          ->disable_flag_override();
      continue;
    }
    CLI::Option* added = command.add_option(flag, help)->type_name(option.text("value_name"));
    if (flag.starts_with('-')) added->take_all();
  }
  command.add_option("--config", "take settings from this job file; flags win")->type_name("FILE");
}

void add_command(CLI::App& app, const std::string& name, const Data& description) {
  CLI::App* command = app.add_subcommand(name, description.text("summary"));
  add_options(*command, description);
  std::string footer = description["examples"].as_list().empty() ? "" : "Example:";
  for (const std::string& example : description["examples"].as_texts()) footer += "\n  shardwright " + example;
  command->footer(footer);
}

void refuse_extras(const CLI::App& command, const Data& description) {
  for (const std::string& word : command.remaining()) {
    if (word == "--") continue;
    std::vector<std::string> flags{"--config"};
    for (const Data& option : description["options"].as_list()) flags.push_back(long_name(option));
    const std::string close = word.starts_with('-') ? nearest(split(word, '=').front(), flags) : "";
    throw Error(fmt::format("`{}` does not take {}", command.get_name(), word),
                {.works = close.empty() ? fmt::format("see `shardwright {} --help`", command.get_name())
                                        : fmt::format("did you mean {}?", close)});
  }
}

Job job_from(const CLI::App& command, const Data& description) {
  Job job;
  for (const char* name : {"--config", "JOB"}) {
    const CLI::Option* file = command.get_option_no_throw(name);
    if (file == nullptr || file->count() == 0) continue;
    job.load(file->results().back());
  }
  for (const Data& option : description["options"].as_list()) {
    const CLI::Option* given = command.get_option(long_name(option));
    if (given->count() == 0) continue;
    Data setting = value_of(option, given->results());
    const std::vector<std::string> keys = split(option.text("key"), '.');
    for (auto key = keys.rbegin(); key != keys.rend(); ++key) setting = Data{{*key, setting}};
    job.set(setting);
  }
  return job;
}

}  // namespace

Data take_prompt(std::vector<const char*>& words) {
  constexpr std::string_view flag = "--prompt";
  Data prompt;
  if (words.size() < 2 || std::string_view(words[1]) != "forward") return prompt;
  for (auto at = words.begin() + 2; at != words.end() && std::string_view(*at) != "--";) {
    const std::string_view word = *at;
    if (word == flag && at + 1 != words.end()) {
      prompt = at[1];
      at = words.erase(at, at + 2);
    } else if (word.starts_with(flag) && word.substr(flag.size()).starts_with('=')) {
      prompt = word.substr(flag.size() + 1);
      at = words.erase(at);
    } else {
      ++at;
    }
  }
  prompt.set_origin(std::string(flag));
  return prompt;
}

HostOptions plugins_asked_for(int argc, const char* const* argv) {
  CLI::App app;
  app.allow_extras()->set_help_flag();
  const bool is_run = argc > 1 && std::string_view(argv[1]) == "run";
  // Only the flags of `run` show which of its words is the job file. A plugin's command has flags not yet known.
  Data description = internal::describe_run();
  Data::List options = description["options"].as_list();
  if (!is_run) std::erase_if(options, [](const Data& option) { return option.text("key") != "plugins.paths"; });
  description.set("options", std::move(options));
  CLI::App& command = is_run ? *app.add_subcommand("run") : app;
  command.set_help_flag();
  add_options(command, description);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError&) {
    // The full parse says what is wrong.
    return {};
  }
  return job_from(command, description).host_options();
}

Invocation parse_arguments(int argc, const char* const* argv, const Host& host) {
  const Data commands = internal::describe_commands(host.registry());
  CLI::App app("Cuts a neural network's checkpoint across devices, and puts it back together.", "shardwright");
  app.set_version_flag("--version", fmt::format("shardwright {}", version()));
  app.footer(
      "`shardwright COMMAND --help` has each command's flags and an example.\nExit status: 0 done, 1 the answer is no, "
      "2 an error.");
  app.require_subcommand(0, 1);
  app.add_option("--plugin", "with --help: also list the commands of this library")->type_name("FILE")->take_all();
  std::vector<std::string> names;
  for (const auto& [name, description] : commands.as_table()) {
    add_command(app, name, description);
    names.push_back(name);
  }
  app.add_subcommand("completion", "Print the completion script for bash, zsh or fish")
      ->footer("Example:\n  source <(shardwright completion bash)");
  if (argc >= 2 && std::string_view(argv[1]) == "completion" && (argc == 2 || argv[2][0] != '-')) {
    return {.message = completion_script(argc >= 3 ? argv[2] : "", commands)};
  }
  names.emplace_back("completion");
  if (argc < 2) throw Error("no command is given\n\n" + app.help());
  if (const std::string first = argv[1]; !first.starts_with('-') && !contains(names, first)) {
    throw Error(fmt::format("unknown command `{}`", first),
                {.works = suggest(first, names) + "; or load the plugin that has it"});
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return {.message = app.help()};
  } catch (const CLI::CallForVersion& request) {
    return {.message = std::string(request.what()) + "\n"};
  } catch (const CLI::ParseError& problem) {
    throw Error(problem.what(), {.works = "flags go after the command; see `shardwright --help`"});
  }
  if (app.get_subcommands().empty()) throw Error("no command is given", {.works = join(names)});
  const CLI::App& command = *app.get_subcommands().front();
  refuse_extras(command, commands[command.get_name()]);
  if (command.get_name() == "run" && command.count("JOB") + command.count("--config") == 0)
    throw Error("no job file is given", {.works = "shardwright run JOB.toml"});
  return {command.get_name(), job_from(command, commands[command.get_name()])};
}

}  // namespace shardwright::cli
