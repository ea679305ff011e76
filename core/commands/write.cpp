// split, reshard and merge: one job, with different defaults.
#include <fmt/format.h>

#include <chrono>

#include "base/text.hpp"
#include "checkpoint/native/native.hpp"
#include "checkpoint/writing.hpp"
#include "commands/commands.hpp"
#include "job/adapters.hpp"
#include "job/completeness.hpp"
#include "job/output_naming.hpp"
#include "job/storing.hpp"
#include "sharding/spec_data.hpp"

namespace shardwright {
namespace {

void note_missing_side_files(const Context& context, const Payload& payload) {
  const std::vector<std::string> missing = context.ask<ModelLibrary>().missing_from(payload.side_files);
  if (missing.empty()) return;
  context.work.note(fmt::format("to be served, the output still needs: {}; --base MODEL supplies what that model has",
                                join(missing)));
}

PlannedModel plan_output(const Context& context, const Input& input, const std::string& format, bool is_cut,
                         bool has_naming) {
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

Result write(const Context& context, bool is_cut, const std::string& usual_format) {
  const auto start = std::chrono::steady_clock::now();
  const Data& options = context.settings["output"];
  const Input input(context, "model", {.defers_checksums = true});
  if (!options.has("path"))
    throw Error("no output is given", {.works = "-o DIR, or `path` under [output] in the job file"});
  input.require_weights();
  require_convertible(input);
  if (is_cut) require_storable(mesh_in(context.settings["mesh"]));
  const std::string format = options.text("format", usual_format);
  const bool has_naming = !output_naming(context, input, format).empty();
  if (context.settings.has("family")) input.family();
  const bool is_for_library = format == context.ask<ModelLibrary>().format();
  if (is_for_library && context.settings["names"] != Data(stored_names))
    context.ask<AdapterFormat>().require_loadable(input);
  require_complete(context, input);
  PlannedModel planned = plan_output(context, input, format, is_cut, has_naming);
  for (const std::string& note : planned.notes) context.work.note(note);
  const std::size_t tensor_count = planned.plan.tensors.size();
  StateDict state = converted(context, input, planned, has_naming ? HeadCopy::drop : HeadCopy::keep);
  add_training_state(context, input, format, state, planned.plan);
  const Payload payload = payload_of(context, input, format, std::move(state), planned.plan);
  const Written written = write_payload(context, payload, Destination::from(context.registry, options));
  if (input.checkpoint().provenance && is_for_library && !input.is_adapter()) note_missing_side_files(context, payload);

  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const Mesh mesh = planned.plan.mesh.stored();
  return {.data = {{"output", options.text("path")},
                   {"format", format},
                   {"mesh", to_data(mesh)},
                   {"ranks", mesh.ranks()},
                   {"tensor_count", tensor_count},
                   {"file_count", written.files},
                   {"bytes", written.bytes},
                   {"resumed_bytes", written.resumed_bytes}},
          .text = fmt::format("wrote {}: {}, {} in {} ({:.2f} s)\n", options.text("path"),
                              mesh.ranks() > 1 ? to_string(mesh) : "whole", human_bytes(written.bytes),
                              plural(written.files, "file"), seconds)};
}

}  // namespace

Result split_command(const Context& context) { return write(context, true, native_format); }
Result merge_command(const Context& context) { return write(context, false, context.ask<ModelLibrary>().format()); }

}  // namespace shardwright
