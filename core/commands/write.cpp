// split, reshard and merge: one job, with different defaults.
#include <fmt/format.h>

#include <chrono>
#include <optional>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "checkpoint/native/native.hpp"
#include "checkpoint/writing.hpp"
#include "commands/commands.hpp"
#include "job/arranging.hpp"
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

Payload under_own_names(const Context& context, const Input& input, const std::string& format, Conversion conversion,
                        bool is_cut) {
  auto [model, state, firsts] = std::move(conversion);
  Plan cut = is_cut ? input.plan(model, firsts) : plan_abridged(context.registry, model, firsts, {}, {});
  for (const std::string& note : cut.notes) context.work.note(note);
  add_training_state(context, input, format, state);
  plan_training_state(state, false, cut);
  return payload_of(context, input, format, std::move(state), std::move(cut));
}

Payload under_naming(const Context& context, const Input& input, const std::string& format, Conversion conversion,
                     bool is_cut) {
  StateDict state = std::move(conversion.state);
  const Data& settings = context.settings;
  if (is_cut && (settings.has("rule") || settings.has("patterns") || settings.has("strategy")))
    context.work.note(
        fmt::format("`{}` fixes its own cuts, so the job's patterns, rules and strategy are not used", format));
  add_training_state(context, input, format, state);
  const Form form = form_to_write(context, input, format);
  if (form == Form::in_memory) context.ask<ModelLibrary>().settle_copies(input, form, state);
  arrange(context, state, form);
  auto [cut, provenance] =
      apply_naming(context, input, format, conversion.model, is_cut ? read_mesh(settings).stored() : Mesh(), state);
  plan_training_state(state, true, cut);
  Payload payload = payload_of(context, input, format, std::move(state), std::move(cut));
  payload.start.provenance = std::move(provenance);
  return payload;
}

Result write(const Context& context, bool is_cut, const std::string& usual_format) {
  const auto start = std::chrono::steady_clock::now();
  const Data& options = context.settings["output"];
  std::optional<Originals::Parsing> parsing(std::in_place, context.originals);
  Input input(context, "model", {.defers_checksums = true});
  if (!options.has("path"))
    throw Error("no output is given", {.works = "-o DIR, or `path` under [output] in the job file"});
  if (is_cut) require_storable(read_mesh(context.settings));
  const std::string format = options.text("format", usual_format);
  const bool has_naming = !output_naming(context, input, format).empty();
  Conversion conversion = conversion_to(context, input, format, is_cut);
  const std::size_t tensor_count = count_with_later_members(tensors_of(conversion.model).size(), conversion.firsts);
  input.release_tensors(conversion.model);
  Payload payload =
      (has_naming ? under_naming : under_own_names)(context, input, format, std::move(conversion), is_cut);
  // What is parsed from here on depends on what is in the output's place, which is no part of the job.
  parsing.reset();
  const Written written = write_payload(context, payload, Destination::from(context.registry, options));
  const bool is_for_library = format == context.ask<ModelLibrary>().format();
  if (input.checkpoint().provenance && is_for_library && !input.is_adapter()) note_missing_side_files(context, payload);

  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const Mesh& mesh = payload.plan.mesh;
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
