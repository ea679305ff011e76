// Commands as a stranger might write them. The variable COMMAND_FAULT plants a mistake.
#include <cstdlib>
#include <shardwright/command.hpp>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

std::string fault() {
  const char* name = std::getenv("COMMAND_FAULT");
  return name == nullptr ? "" : name;
}

/// Gives its settings back.
class Echo final : public Command {
 public:
  Usage usage() const override {
    Usage usage{.summary = "Say what was asked",
                .takes = {"mesh.tp", "output.path", "output.force"},
                .options = {{"echo.word", "WORD", OptionType::text},
                            {"echo.share", "--share", OptionType::real, "X", "a share of something"},
                            {"echo.times", "--times", OptionType::count, "N"},
                            {"echo.list", "--list", OptionType::path, "FILE"},
                            // The shipped `estimate` has this key too, as a count.
                            {"cluster.gpus", "--gpus", OptionType::text, "WORDS"}}};
    if (fault() == "key") usage.options.push_back({"mesh.mine", "--mine", OptionType::flag});
    if (fault() == "flag") usage.options.push_back({"echo.tp", "--tp", OptionType::count});
    if (fault() == "shell") usage.options.push_back({"echo.odd", "--a'b", OptionType::flag});
    if (fault() == "takes") usage.takes.emplace_back("mesh.tq");
    return usage;
  }

  Result run(const Session& session) const override {
    if (fault() == "throw") throw std::out_of_range("past the end");
    const Data& settings = session.settings();
    session.work().note("echoing");
    if (const Data& output = settings["output"]["path"]; !output.is_null()) session.write_file(output, "echo\n");
    return {.ok = settings["echo"].text("word") != "no",
            .data = {{"echo", settings["echo"]}, {"mesh", settings["mesh"]}, {"gpus", settings["cluster"]["gpus"]}},
            .text = "echoed\n"};
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("commands", registry) {
  registry.add<Echo>("echo");
  if (fault().starts_with("name ")) registry.add<Echo>(fault().substr(5));
}
