// What Megatron's three formats share. namings/megatron.naming.toml has the tensors.
#pragma once

#include <shardwright/registry.hpp>

#include "../support/distcp.hpp"

namespace shardwright::megatron {

using pickle::Value;

inline constexpr const char* naming_name = "megatron";
inline constexpr const char* why_random_state =
    "each rank's random state cannot be carried over: resume with --no-load-rng";
/// These formats lie in files that a general format also takes for its own.
inline constexpr int surer_than_general = 3;
/// The folder of a save from which Megatron loads no optimizer, and the file that names the folder to load.
inline constexpr const char* release = "release";
inline constexpr const char* tracker_file = "latest_checkpointed_iteration.txt";

inline bool has_part(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

Data arguments_in(const Value& state);
/// The output's arguments, as the namespace of a release.
opcodes::Code release_arguments(const Checkpoint& output);

/// A DCP save may be named by its hidden metadata file.
Location dcp_folder(const Location& path);
/// fsdp_dtensor and torch_dcp keep the nested state's keys in the names, and torch_dist does not.
enum class Names : std::uint8_t { foreign, flat, nested };
Names names_in(const Location& folder);

/// Returns whether an item of a save cannot be carried, and accounts for it if so.
bool passes_over(Gatherer& gatherer, const std::string& name);
/// Gives `use` the value of an item that DCP stores as bytes. Within side_by_side(), it does so in its turn.
void open_item(const Gatherer& gatherer, const StoredTensor& item, const std::function<void(const Value&)>& use,
               const AwaitTurn& await_turn = {});

void add_torch_dist(Registry& registry);
void add_nested_dcp(Registry& registry);
void add_rank_files(Registry& registry);

}  // namespace shardwright::megatron
