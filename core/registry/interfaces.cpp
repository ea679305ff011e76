// Each interface's destructor is defined here, in the core, so that all plugins share one type for it.
#include <shardwright/adapter.hpp>
#include <shardwright/command.hpp>
#include <shardwright/error.hpp>
#include <shardwright/exporter.hpp>
#include <shardwright/format.hpp>
#include <shardwright/mutator.hpp>
#include <shardwright/runtime.hpp>
#include <shardwright/schedule.hpp>
#include <shardwright/strategy.hpp>
#include <shardwright/tokenizer.hpp>

namespace shardwright {

Extension::~Extension() = default;
Adapter::~Adapter() = default;
std::optional<KnownKeys> Adapter::known_keys() const { return std::nullopt; }
Command::~Command() = default;
Exporter::~Exporter() = default;
Report::~Report() = default;
Tokenizer::~Tokenizer() = default;
MutatorFactory::~MutatorFactory() = default;
Schedule::~Schedule() = default;
Strategy::~Strategy() = default;
std::vector<std::string> Strategy::options() const { return {}; }
World::~World() = default;
Runtime::~Runtime() = default;

Format::~Format() = default;

int Format::recognise(const Location& path) const { return path.is_local() ? recognise(path.path()) : 0; }

Checkpoint Format::read(const Location& path) const { return read(path.path()); }

int Format::recognise(const std::filesystem::path& /*path*/) const { return 0; }

Checkpoint Format::read(const std::filesystem::path& /*path*/) const {
  throw Error("this format can be written but not read");
}

void Format::arrange(const Plan& /*plan*/, const Data& options, Checkpoint& /*output*/) const {
  throw Error("this format can be read but not written", {.where = options["format"].origin()});
}

void Format::describe(const Plan& /*plan*/, const Checkpoint& /*output*/, const Emit& /*emit*/) const {}

std::string Format::naming() const { return {}; }
bool Format::holds_training_state() const { return false; }

}  // namespace shardwright
