// split, reshard and merge: one job, with different defaults.
#include <fmt/format.h>

#include <chrono>

#include "base/text.hpp"
#include "formats/builtin.hpp"
#include "job/output.hpp"
#include "sharding/spec_data.hpp"

namespace shardwright {
namespace {

Result write(const Context& context, PlannedModel (Input::*plan)() const, const std::string& usual_format) {
  const auto start = std::chrono::steady_clock::now();
  const Data& options = context.settings["output"];
  const Input input(context, "model");
  if (!options.has("path"))
    throw Error("no output is given", {.works = "-o DIR, or `path` under [output] in the job file"});
  input.require_weights();
  guard_output(context, input, options.text("path"));
  const PlannedModel planned = (input.*plan)();
  for (const std::string& note : planned.notes) context.work.note(note);
  const std::string format = options.text("format", usual_format);
  const Written written = write_checkpoint(context, input, planned, format);

  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const Mesh mesh = planned.plan.mesh.stored();
  return {.data = {{"output", options.text("path")},
                   {"format", format},
                   {"mesh", to_data(mesh)},
                   {"ranks", mesh.ranks()},
                   {"tensors", planned.plan.tensors.size()},
                   {"files", written.files},
                   {"bytes", written.bytes}},
          .text = fmt::format("wrote {}: {}, {} in {} ({:.2f} s)\n", options.text("path"),
                              mesh.ranks() > 1 ? to_string(mesh) : "whole", human_bytes(written.bytes),
                              plural(written.files, "file"), seconds)};
}

}  // namespace

Result split_command(const Context& context) { return write(context, &Input::plan, native_format); }
Result merge_command(const Context& context) { return write(context, &Input::plan_whole, huggingface_format); }

}  // namespace shardwright
