// split, reshard and merge: one job, with different defaults.
#include <fmt/format.h>

#include <chrono>

#include "base/text.hpp"
#include "commands/commands.hpp"
#include "formats/builtin.hpp"
#include "job/output_naming.hpp"
#include "job/storing.hpp"
#include "output/writing.hpp"
#include "sharding/spec_data.hpp"

namespace shardwright {
namespace {

/// Most files of ranks cannot show that the last rank or the last layers are lost. Only the config can.
void require_whole_model(const Context& context, const Input& input) {
  const Checkpoint& checkpoint = input.checkpoint();
  const bool has_ranks =
      std::ranges::any_of(checkpoint.files, [](const StoredFile& file) { return file.rank.has_value(); });
  const Translation& translation = input.translation();
  if (!checkpoint.provenance || context.settings["names"] == Data(stored_names) ||
      (translation.renames && !translation.is_applied) || (!has_ranks && !context.settings.has("base")))
    return;
  try {
    if (const std::string family = input.family(); !family.empty()) input.model(family, {});
  } catch (const Error& problem) {
    throw Error(fmt::format("{}\n  if no rank's file is missing, --names stored writes the tensors as they are",
                            problem.what()));
  }
}

void note_missing_side_files(const Context& context, const Input& input) {
  const auto& sides = input.checkpoint().side_files;
  std::vector<std::string> missing;
  for (const char* start : {"config.json", "tokenizer", "generation_config.json"}) {
    if (std::ranges::none_of(sides, [&](const SideFile& side) { return side.name.starts_with(start); }))
      missing.emplace_back(start);
  }
  if (input.translation().is_derived) context.work.note("config.json is derived from the stored arguments");
  if (missing.empty() || (missing.size() == 1 && missing[0].starts_with("generation"))) return;
  context.work.note(fmt::format("to be served, the output still needs: {}; --base MODEL supplies what that model has",
                                join(missing)));
}

PlannedModel plan_output(const Context& context, const Input& input, const std::string& format, bool is_cut) {
  const bool has_naming = !output_naming(context, input, format).empty();
  if (is_cut && !has_naming) return input.plan();
  require_whole_model(context, input);
  PlannedModel planned = input.plan_whole();
  if (!is_cut) return planned;
  planned.plan.mesh = mesh_in(context.settings["mesh"]);
  if (context.settings.has("rule") || context.settings.has("patterns"))
    planned.notes.push_back(
        fmt::format("`{}` fixes its own cuts, so the job's patterns and rules are not used", format));
  return planned;
}

Data::List listed(const std::vector<Account::Entry>& entries) {
  Data::List list;
  for (const auto& [name, why] : entries) list.push_back({{"name", name}, {"why", why}});
  return list;
}

Result write(const Context& context, bool is_cut, const std::string& usual_format) {
  const auto start = std::chrono::steady_clock::now();
  const Data& options = context.settings["output"];
  const Input input(context, "model", {.defers_checksums = true});
  if (!options.has("path"))
    throw Error("no output is given", {.works = "-o DIR, or `path` under [output] in the job file"});
  input.require_weights();
  if (const std::string& refusal = input.translation().refusal; !refusal.empty()) {
    throw Error(fmt::format("cannot convert {}", input.label()),
                {.cause = refusal, .works = input.translation().remedy});
  }
  if (is_cut) require_storable(mesh_in(context.settings["mesh"]));
  const std::string format = options.text("format", usual_format);
  PlannedModel planned = plan_output(context, input, format, is_cut);
  for (const std::string& note : planned.notes) context.work.note(note);
  const std::size_t tensor_count = planned.plan.tensors.size();
  StateDict state = converted(context, input, planned);
  add_training_state(context, input, format, state, planned.plan);
  const Written written = write_payload(context, payload_of(context, input, format, std::move(state), planned.plan),
                                        Destination::from(options));
  for (const auto& [name, why] : context.account.left_out) context.work.note(name + " is left out: " + why);
  for (const auto& [name, why] : context.account.changed) context.work.note(name + " is changed: " + why);
  if (input.checkpoint().provenance && format == huggingface_format) note_missing_side_files(context, input);

  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const Mesh mesh = planned.plan.mesh.stored();
  return {.data = {{"output", options.text("path")},
                   {"format", format},
                   {"mesh", to_data(mesh)},
                   {"ranks", mesh.ranks()},
                   {"tensor_count", tensor_count},
                   {"file_count", written.files},
                   {"bytes", written.bytes},
                   {"resumed_bytes", written.resumed_bytes},
                   {"account",
                    {{"changed", listed(context.account.changed)}, {"left_out", listed(context.account.left_out)}}}},
          .text = fmt::format("wrote {}: {}, {} in {} ({:.2f} s)\n", options.text("path"),
                              mesh.ranks() > 1 ? to_string(mesh) : "whole", human_bytes(written.bytes),
                              plural(written.files, "file"), seconds)};
}

}  // namespace

Result split_command(const Context& context) { return write(context, true, native_format); }
Result merge_command(const Context& context) { return write(context, false, huggingface_format); }

}  // namespace shardwright
