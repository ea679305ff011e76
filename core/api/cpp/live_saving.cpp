#include "api/cpp/live_saving.hpp"

#include <fmt/format.h>

#include <shardwright/config.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/model_library.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "api/cpp/held_shard.hpp"
#include "checkpoint/native/native.hpp"
#include "checkpoint/safetensors.hpp"
#include "checkpoint/writing.hpp"
#include "storage/connections.hpp"

namespace shardwright {
namespace {

Plan requested_plan(const Data& request) {
  Plan plan;
  plan.mesh = mesh_from(request.at("mesh"));
  plan.family = request.text("family");
  for (const Data& cell : request["cells"].as_list()) plan.cells.push_back(cell.as_texts());
  for (const auto& [use, name] : request["ties"].as_table()) plan.ties[use] = name.as_text();
  for (const Data& tensor : request.at("tensors").as_list()) {
    plan.tensors.push_back({tensor.text("name"), safetensors::dtype_from(tensor.at("dtype")),
                            tensor.at("shape").as_ints(), spec_from(tensor.at("spec")), tensor.at("stages").as_ints(),
                            member_from(tensor["member"])});
  }
  return plan;
}

/// Null if the rank's file has nothing of the tensor.
std::shared_ptr<const Source> lent_shard(const Plan& plan, std::size_t number, std::int64_t rank, const Data& ranges,
                                         const ShardReader& read) {
  const PlannedTensor& tensor = plan.tensors[number];
  const std::optional<Region> needed = plan.region(tensor, rank);
  if (!needed) return nullptr;
  const Region held = ranges.is_null() ? Region() : region_from(ranges, tensor.shape);
  if (ranges.is_null() || count(intersect(*needed, held)) != count(*needed))
    throw Error(fmt::format("rank {} cannot be saved without its shard of {}", rank, tensor.name));
  return std::make_shared<HeldShard>(tensor.dtype, held, [number, &read](Range bytes, Buffer& spare) {
    const std::span<std::byte> copy = spare.take(bytes.size());
    read(number, bytes.begin, copy);
    return copy;
  });
}

/// What a model's folder has beside its config and its weights. The run goes on if that folder is gone.
StateDict files_at(const Context& context, const std::string& origin) {
  const Finder& finder = context.ask<Finder>();
  StateDict found;
  try {
    found = files_of(finder.discover_base(finder.locate(context.registry, origin, {}, {}), {}));
  } catch (const Error&) {
    return {};
  }
  remove_file(found, config_name);
  for (const std::string& name : quantisation_files(context.registry)) remove_file(found, name);
  return found;
}

std::vector<SideFile> requested_files(const Context& context, const Data& request) {
  const ModelLibrary& library = context.ask<ModelLibrary>();
  StateDict state;
  for (const auto& [name, text] : request["files"].as_table())
    state.files.push_back({.name = name, .size_bytes = std::ssize(text.as_text()), .literal = text.as_text()});
  for (const std::string& origin : request["origins"].as_texts()) {
    library.fill_from_base(state, files_at(context, origin));
    if (library.missing_from(state.files).empty()) break;
  }
  return state.files;
}

void write_requested(const Context& context, const Data& request, const ShardReader& read) {
  Payload payload{.format = native_format, .plan = requested_plan(request), .label = request.text("name")};
  Destination destination = Destination::from(context.registry, context.settings["output"]);
  const Data& rank = request["rank"];
  destination.own_ranks = rank.is_null() ? Shape() : Shape{rank.as_int()};
  for (const Data& tensor : request["tensors"].as_list()) {
    const std::size_t number = payload.sources.size();
    payload.sources.push_back(rank.is_null() ? nullptr
                                             : lent_shard(payload.plan, number, rank.as_int(), tensor["ranges"], read));
    payload.start.entries[tensor.text("name")].path =
        tensor.has("path") ? tensor["path"].as_list() : Data::List{"model", tensor["name"]};
  }
  record_entries(payload.start);
  if (context.processes.is_first()) payload.side_files = requested_files(context, request);
  write_payload(context, payload, destination);
}

}  // namespace

void save_live(const Host& host, const Job& job, const Data& request, std::unique_ptr<World> world,
               const ShardReader& read) {
  ProcessGroup processes(std::move(world));
  try {
    StandingJob own(host, job.settings(host));
    with_connections([&] {
      write_requested({host.registry(), own.settings, own.work, processes, own.originals, own.account}, request, read);
    });
    // The others wait here until the first has published it.
    processes.broadcast({});
  } catch (const std::exception& problem) {
    processes.fail(problem.what());
    throw;
  }
}

}  // namespace shardwright
