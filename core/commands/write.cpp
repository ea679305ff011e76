// split, reshard and merge: one job, with different defaults.
#include <fmt/format.h>

#include <chrono>
#include <shardwright/spec_data.hpp>

#include "base/text.hpp"
#include "checkpoint/native/native.hpp"
#include "checkpoint/writing.hpp"
#include "commands/commands.hpp"
#include "job/adapters.hpp"
#include "job/output_naming.hpp"
#include "job/storing.hpp"

namespace shardwright {
namespace {

void note_missing_side_files(const Context& context, const Payload& payload) {
  const std::vector<std::string> missing = context.ask<ModelLibrary>().missing_from(payload.side_files);
  if (missing.empty()) return;
  context.work.note(fmt::format("to be served, the output still needs: {}; --base MODEL supplies what that model has",
                                join(missing)));
}

Model whole_model(const Context& context, const Input& input) {
  context.ask<Auditor>().require_whole_model(input);
  return input.whole();
}

/// A naming makes its own cuts later, so of its plan only the mesh counts.
Plan whole_plan(const Context& context, const Model& model, const std::string& format, bool is_cut) {
  Plan whole = plan(context.registry, model, {}, {});
  if (!is_cut) return whole;
  whole.mesh = read_mesh(context.settings);
  if (context.settings.has("rule") || context.settings.has("patterns") || context.settings.has("strategy"))
    whole.notes.push_back(fmt::format("`{}` fixes its own cuts, so the job's patterns and rules are not used", format));
  return whole;
}

Result write(const Context& context, bool is_cut, const std::string& usual_format) {
  const auto start = std::chrono::steady_clock::now();
  const Data& options = context.settings["output"];
  const Input input(context, "model", {.defers_checksums = true});
  if (!options.has("path"))
    throw Error("no output is given", {.works = "-o DIR, or `path` under [output] in the job file"});
  input.require_weights();
  input.require_convertible();
  if (is_cut) require_storable(read_mesh(context.settings));
  const std::string format = options.text("format", usual_format);
  const bool has_naming = !output_naming(context, input, format).empty();
  if (context.settings.has("family")) input.family();
  const bool is_for_library = format == context.ask<ModelLibrary>().format();
  if (is_for_library && context.settings["names"] != Data(stored_names))
    context.ask<AdapterFormat>().require_loadable(input);
  context.ask<Auditor>().require_complete(input);
  const bool is_planned = is_cut && !has_naming;
  const Model model = is_planned ? input.model() : whole_model(context, input);
  Plan cut = is_planned ? input.plan(model) : whole_plan(context, model, format, is_cut);
  const Mesh mesh = cut.mesh.stored();
  for (const std::string& note : cut.notes) context.work.note(note);
  const std::size_t tensor_count = cut.tensors.size();
  StateDict state = converted(context, input, model, has_naming ? HeadCopy::drop : HeadCopy::keep);
  add_training_state(context, input, format, state, cut);
  const Payload payload = payload_of(context, input, format, std::move(state), std::move(cut));
  const Written written = write_payload(context, payload, Destination::from(context.registry, options));
  if (input.checkpoint().provenance && is_for_library && !input.is_adapter()) note_missing_side_files(context, payload);

  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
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
