#include "cli/completion.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

namespace shardwright::cli {
namespace {

std::vector<std::string> flags_of(const Data& command) {
  std::vector<std::string> flags{"--config", "--help"};
  for (const Data& option : command["options"].as_list()) {
    if (std::string flag = split(option.text("flag"), ',').back(); flag.starts_with("--"))
      flags.push_back(std::move(flag));
    if (option.text("type") == "toggle") flags.push_back("--no-" + flags.back().substr(2));
  }
  return flags;
}

std::string bash_script(const Data& commands) {
  std::vector<std::string> names{"completion"};
  std::string cases;
  for (const auto& [name, command] : commands.as_table()) {
    names.push_back(name);
    cases += fmt::format("      {}) choices='{}' ;;\n", name, join(flags_of(command), " "));
  }
  return fmt::format(R"(_shardwright() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} choices=
  if ((COMP_CWORD == 1)); then
    choices='{}'
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{}    esac
  fi
  COMPREPLY=($(compgen -W "$choices" -- "$word"))
}}
complete -o default -F _shardwright shardwright
)",
                     join(names, " "), cases);
}

std::string fish_script(const Data& commands) {
  std::string script;
  for (const auto& [name, command] : commands.as_table()) {
    script += fmt::format("complete -c shardwright -f -n __fish_use_subcommand -a {}\n", name);
    for (const std::string& flag : flags_of(command))
      script +=
          fmt::format("complete -c shardwright -n '__fish_seen_subcommand_from {}' -l {}\n", name, flag.substr(2));
  }
  return script;
}

}  // namespace

std::string completion_script(const std::string& shell, const Data& commands) {
  if (shell == "bash") return bash_script(commands);
  if (shell == "zsh") return "autoload -U +X bashcompinit && bashcompinit\n" + bash_script(commands);
  if (shell == "fish") return fish_script(commands);
  throw Error(fmt::format("there is no completion for the shell `{}`", shell),
              {.works = "shardwright completion bash, zsh or fish"});
}

}  // namespace shardwright::cli
