#include "checkpoint/writing.hpp"

#include <fmt/format.h>

#include <map>
#include <set>
#include <shardwright/adapter_format.hpp>
#include <shardwright/checked.hpp>
#include <shardwright/config.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/limits.hpp>
#include <shardwright/text.hpp>
#include <utility>

#include "base/file.hpp"
#include "base/parse.hpp"
#include "checkpoint/format_checks.hpp"
#include "checkpoint/identity.hpp"
#include "checkpoint/native/native.hpp"
#include "checkpoint/side_files.hpp"
#include "checkpoint/source_identity.hpp"
#include "checkpoint/teamwork.hpp"
#include "registry/blame.hpp"
#include "storage/access.hpp"
#include "storage/connections.hpp"
#include "storage/guard.hpp"
#include "storage/shared_folder.hpp"
#include "transfer/checksum.hpp"
#include "transfer/stored_source.hpp"
#include "transfer/writer.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::int64_t max_shards = 100'000'000;

void ask_for_checksums(Checkpoint& output) {
  for (StoredTensor& tensor : output.tensors) {
    for (Piece& piece : tensor.pieces) piece.checksum = 0;
  }
}

/// Before a format spends memory on each.
void require_few_enough(const Plan& plan) {
  require_storable(plan.mesh);
  const std::int64_t ranks = plan.mesh.ranks();
  std::int64_t shards = 0;
  for (const PlannedTensor& tensor : plan.tensors)
    shards += std::ssize(tensor.stages) * (ranks / plan.mesh.size("pp") / plan.mesh.size(tensor.member.axes));
  if (shards <= max_shards && std::ssize(plan.tensors) <= max_tensors) return;
  throw Error(fmt::format("cannot write {} as {}", plural(std::ssize(plan.tensors), "tensor"), plural(shards, "shard")),
              {.cause = fmt::format("the limits are {} tensors and {} shards", with_commas(max_tensors),
                                    with_commas(max_shards))});
}

/// One output on its way to disk.
class Writing {
 public:
  Writing(const Context& context, const Payload& payload, const Destination& destination)
      : context_(context),
        payload_(payload),
        destination_(destination),
        plan_(payload.plan),
        format_(payload.format),
        target_(destination.path),
        sync_(destination.sync || (destination.force && is_occupied(target_))),
        output_(payload.start) {
    require_few_enough(plan_);
    output_.tag = destination.own_ranks ? "" : destination.tag;
    // A format may name its files by these. They are listed again, with their checksums, as they are copied.
    output_.side_files = payload.side_files;
    call_plugin<Format>(context.registry, format_, [&](const Format& chosen) {
      chosen.arrange(plan_, context.settings["output"], output_);
      if (!context.registry.is_shipped<Format>(format_) && output_.account.objections.empty())
        require_sound_arrangement(plan_, output_);
    });
    output_.side_files.clear();
    for (const auto& [name, why, works] : output_.account.objections)
      throw Error(fmt::format("`{}` cannot hold {}", format_, name), {.cause = why, .works = works});
    context.account.add(output_.account);
    if (needs_job_file()) ask_for_checksums(output_);
    wanted_.assign(output_.files.size(), true);
    if (!destination.only_ranks.is_null()) choose_ranks(destination.only_ranks);
    for (std::size_t f = 0; f < wanted_.size(); ++f) {
      if (wanted_[f]) files_.push_back(output_.files[f]);
    }
    written_.files = std::ssize(files_);
    for (const StoredFile& file : files_) written_.bytes = checked_add(written_.bytes, file.size_bytes);
    for (const SideFile& side : payload.side_files) written_.bytes = checked_add(written_.bytes, side.size_bytes);
  }

  Written run() {
    for (const std::string& note : output_.notes) context_.work.note(note);
    if (!destination_.own_ranks) require_same_source(context_, payload_.label, output_);
    // The first process makes the files and finishes them. In between, all write their own tensors into them.
    if (!context_.processes.is_first()) {
      output_.folder = target_.with_path(context_.processes.broadcast({}));
      const fs::path journal = context_.processes.broadcast({});
      if (const std::string tag = context_.processes.broadcast({}); !tag.empty()) output_.tag = tag;
      copy_tensors(journal);
      return written_;
    }
    guard_sources(context_.settings, context_.originals, target_);
    finder().guard_place(context_.registry, incoming());
    if (!share_.empty() && !output_.tag) output_.tag = tag_of_job(context_, plan_);
    if (share_.empty() && must_be_filled_in_place(target_)) share_ = all_ranks;
    if (share_.empty()) guard_renaming(context_.settings, target_);
    const auto draft =
        start_draft(target_, {run_identity(context_, format_, output_), share_, sync_,
                              context_.originals.common_mode() & mode_of_folder(payload_.folder), is_repeatable()});
    admit(*draft);
    try {
      fill(*draft);
    } catch (const std::exception& problem) {
      if (const std::string place = context_.work.is_preempted() ? draft->keep() : ""; !place.empty())
        context_.work.note(fmt::format("what is finished stays in {}, and the same command goes on from there", place));
      // The draft is cleared only once no other process can add to it.
      context_.processes.fail(problem.what());
      throw;
    }
    publish(*draft);
    return written_;
  }

 private:
  /// A mutator's values may depend on anything, and a caller's memory may be other than last time.
  bool is_repeatable() const {
    return !context_.settings.has("mutator") && !destination_.tag && !destination_.own_ranks;
  }

  void fill(OutputDraft& draft) {
    output_.folder = target_.with_path(draft.folder());
    OutputDraft::Sizes sizes;
    for (const StoredFile& file : files_) sizes.emplace_back(vetted(file.name), file.size_bytes);
    draft.start(sizes, written_.bytes);
    copy_side_files(draft);
    const std::optional<std::uint64_t> other = other_job_in_target();
    const std::optional<std::string> tag = other ? std::exchange(output_.tag, std::nullopt) : std::nullopt;
    context_.processes.broadcast(output_.folder.path());
    const fs::path journal = context_.processes.broadcast(is_repeatable() ? draft.journal() : fs::path());
    context_.processes.broadcast(output_.tag.value_or(""));
    copy_tensors(journal);
    if (other && id_of_job(format_, plan_, output_) != other) output_.tag = tag;
    if (written_.resumed_bytes > 0)
      context_.work.note(fmt::format("resumed: an earlier run had finished {}", human_bytes(written_.resumed_bytes)));
    emit_descriptions(draft);
    context_.originals.require_unchanged();
    draft.finish(summary());
    context_.work.advance(0);  // The last moment at which to stop.
  }

  DraftSummary summary() const {
    DraftSummary summary{.last_names = {std::string(config_name), context_.ask<AdapterFormat>().config_file()}};
    summary.last_names.insert(summary.last_names.end(), indexes_.begin(), indexes_.end());
    for (const StoredTensor& tensor : output_.tensors) {
      for (const Piece& piece : tensor.pieces) {
        if (wanted_[piece.file]) summary.tensor_bytes += bytes_of(tensor.dtype, count(piece.region));
      }
    }
    return summary;
  }

  /// A job that read everything, as a whole one does, took its id from the values. The ranks in the target may be such
  /// a job's, of these very values. Only reading them all shows that, and then the new ranks must get their id.
  std::optional<std::uint64_t> other_job_in_target() const {
    if (!output_.tag || !is_repeatable()) return std::nullopt;
    const std::optional<std::uint64_t> there = job_in_folder(target_, format_, plan_, output_);
    if (!there || there == id_of_job(format_, plan_, output_)) return std::nullopt;
    context_.work.note(
        fmt::format("{} has another job id, so the whole source is read to see whether it has the same "
                    "values",
                    target_.string()));
    return there;
  }

  /// Throws if what is at the target is in the way. Returns whether the output will replace it as a whole.
  bool admit(const OutputDraft& draft) const {
    if (draft.owns_target()) return true;
    finder().guard_contents(context_.registry, incoming());
    if (share_.empty()) {
      if (!is_occupied(target_)) return false;
      guard_replacing(context_.settings, target_, occupant(), destination_.force);
      return true;
    }
    if (share_ == all_ranks) {
      if (list_folder(target_).size() == 1) return false;
      throw Error(fmt::format("{} is not empty", target_.string()), {.works = "another output"});
    }
    const auto there =
        std::ranges::find_if(files_, [&](const StoredFile& file) { return exists(target_ / file.name); });
    if (there != files_.end() && !destination_.force)
      guard_replacing_files(target_, occupant(), false, already_exists(target_ / there->name));
    return false;
  }

  void publish(OutputDraft& draft) {
    // No reader takes a folder for a model before its weights are there, so those come last.
    for (const StoredFile& file : files_) names_.push_back(file.name);
    // Files may have been put there while the job ran.
    const bool replaces = share_.empty() && admit(draft);
    require_no_storage_failure();
    if (share_.empty()) {
      draft.publish(replaces);
    } else if (share_ == all_ranks) {
      draft.publish_files(names_, false);
    } else {
      publish_share(draft,
                    {weakly_canonical(absolute(target_)), names_, incoming().weights, [this] { return occupant(); },
                     destination_.force},
                    context_.work);
    }
  }

  /// No draft is given a name that leads out of it. A local one checks that itself, once it has removed any links.
  const std::string& vetted(const std::string& name) const {
    if (!target_.is_local()) require_inside_folder(name, target_ / "");
    return name;
  }

  const Finder& finder() const { return context_.ask<Finder>(); }

  Occupant occupant() const {
    Occupant found = finder().occupant_of(context_.registry, incoming());
    require_no_storage_failure();
    return found;
  }

  Incoming incoming() const {
    std::vector<std::string> weights;
    for (const StoredFile& file : output_.files) weights.push_back(file.name);
    const auto indexes = [this] {
      std::set<std::string> names;
      describe(
          [&](const std::string& name, std::int64_t /*offset*/, std::string_view /*bytes*/) { names.insert(name); });
      return std::vector(names.begin(), names.end());
    };
    return {.target = target_,
            .where = context_.settings["output"]["path"].origin(),
            .label = payload_.label,
            .source = payload_.folder,
            .plan = plan_,
            .side_files = payload_.side_files,
            .weights = std::move(weights),
            .indexes = indexes,
            .is_share = !share_.empty()};
  }

  /// The native format's manifest names the job already, and a format without ranks has none to mix.
  bool needs_job_file() const {
    return format_ != native_format &&
           std::ranges::any_of(output_.files, [](const StoredFile& file) { return file.rank.has_value(); });
  }

  void describe(const Format::Emit& emit) const {
    call_plugin<Format>(context_.registry, format_,
                        [&](const Format& format) { format.describe(plan_, output_, emit); });
  }

  void choose_ranks(const Data& only) {
    const Shape ranks = parse_number_ranges(only, plan_.mesh.ranks());
    share_ = fmt::format("ranks-{}", to_hex(checksum_of(number_ranges(ranks))));
    for (std::size_t f = 0; f < wanted_.size(); ++f) {
      const StoredFile& file = output_.files[f];
      if (!file.rank) throw Error("this format has no files for each rank", {.where = only.origin()});
      wanted_[f] = std::ranges::binary_search(ranks, *file.rank);
    }
  }

  void copy_side_files(OutputDraft& draft) {
    Checkpoint source;
    source.folder = payload_.folder;
    std::vector<SideFile> sides = payload_.side_files;
    std::ranges::sort(sides, {}, &SideFile::name);
    for (const SideFile& side : sides) {
      if (std::ranges::count(output_.files, side.name, &StoredFile::name) > 0)
        throw Error(fmt::format("{} has a file named {}, and so would its weights", payload_.label, side.name));
      const auto copy = draft.create(vetted(side.name), side.source);
      std::int64_t size_bytes = 0;
      names_.push_back(side.name);
      const std::uint64_t checksum =
          stream_side_file(source, side, [&](std::int64_t offset, std::span<const std::byte> bytes) {
            copy->write(offset, bytes);
            size_bytes += std::ssize(bytes);
            context_.work.advance(0);
          });
      if (const std::string problem = side_file_problem(source, side, checksum); !problem.empty()) {
        throw Error(fmt::format("{} is damaged", payload_.label),
                    {.cause = problem, .works = "restore the file; to change it, merge first"});
      }
      copy->flush();
      output_.side_files.push_back({side.name, size_bytes, checksum});
    }
  }

  /// For each file, whether this process writes values into it.
  std::vector<bool> own_files() const {
    std::vector<bool> own = wanted_;
    for (std::size_t f = 0; f < own.size() && destination_.own_ranks; ++f)
      own[f] = std::ranges::binary_search(*destination_.own_ranks, output_.files[f].rank.value_or(0));
    if (std::ranges::count(own, true) > 0 && output_.folder.is_local() && !exists(output_.folder)) {
      throw Error(fmt::format("cannot reach {}", output_.folder.string()),
                  {.cause = "the first process has made it, and all write into it",
                   .works = "an output on a file system that all the machines share"});
    }
    return own;
  }

  /// The first process's own sync does not reach what another machine has cached.
  void sync_written(const std::vector<bool>& own_tensors, const std::vector<bool>& is_own) const {
    std::set<std::size_t> written;
    for (std::size_t t = 0; t < own_tensors.size(); ++t) {
      for (const Piece& piece : output_.tensors[t].pieces) {
        if (own_tensors[t] && is_own[piece.file]) written.insert(piece.file);
      }
    }
    for (const std::size_t f : written) open_drafted(output_.folder / output_.files[f].name)->sync();
  }

  void copy_tensors(const fs::path& journal) {
    ProcessGroup& processes = context_.processes;
    auto sources = payload_.sources;
    const std::vector<bool> own_tensors =
        destination_.own_ranks ? std::vector(sources.size(), true) : own_stretch(processes, output_, sources, wanted_);
    for (std::size_t t = 0; t < sources.size(); ++t) {
      if (!own_tensors[t]) sources[t] = nullptr;
    }
    const std::vector<bool> is_own = own_files();
    const Verifier* verifier = payload_.input ? &payload_.input->verifier : nullptr;
    const WriteReport report =
        write_tensors(output_, sources, {is_own, sync_, journal, processes.index(), verifier}, context_.work);
    if (payload_.input) payload_.input->finish(context_.work);
    if (!processes.is_first()) {
      // What a distant storage's own writer has finished is there to stay.
      if (sync_ && (output_.folder.is_local() || !report.is_gathered)) sync_written(own_tensors, is_own);
      context_.originals.require_unchanged_here();
    }
    const TeamReport found = gather_reports(processes, output_, own_tensors,
                                            output_.tag ? is_own : std::vector(is_own.size(), true), report);
    written_.resumed_bytes = found.resumed_bytes;
    // With every rank's checksums at hand, nothing need stand in for them.
    if (destination_.own_ranks) output_.tag.reset();
    for (const std::string& remark : found.remarks) context_.work.note(remark);
    if (const std::int64_t more = found.remark_count - std::ssize(found.remarks); more > 0)
      context_.work.note(fmt::format("and the like for {} more tensors", more));
  }

  void emit_descriptions(OutputDraft& draft) {
    std::map<std::string, bool> is_written;
    for (std::size_t f = 0; f < wanted_.size(); ++f) is_written[output_.files[f].name] = wanted_[f];
    std::unique_ptr<WritableFile> file;
    std::string open_name;
    const auto emit = [&](const std::string& name, std::int64_t offset, std::string_view bytes) {
      if (is_written.emplace(name, true).second) start_index(draft, name);
      if (!is_written[name]) return;
      if (!file || open_name != name) {
        if (file) file->flush();
        file = open_drafted(output_.folder / name);
        open_name = name;
      }
      file->write(offset, bytes_in(bytes));
    };
    const std::optional<std::uint64_t> job = needs_job_file() ? std::optional(job_of(format_, output_)) : std::nullopt;
    for (StoredFile& one : output_.files) one.job = job;
    describe(emit);
    if (job) emit(std::string(job_file_name), 0, to_hex(*job) + "\n");
    if (file) file->flush();
  }

  void start_index(OutputDraft& draft, const std::string& name) {
    if (std::erase(names_, name) > 0) context_.account.leave_out(name, fmt::format("`{}` writes its own", format_));
    draft.create(vetted(name), {});
    names_.insert(names_.begin(), name);
    indexes_.push_back(name);
  }

  const Context& context_;
  const Payload& payload_;
  const Destination& destination_;
  const Plan& plan_;
  std::string format_;
  Location target_;
  bool sync_;
  Checkpoint output_;
  std::vector<bool> wanted_;
  /// Not empty if the files are published one by one, as they are when only some ranks are written.
  std::string share_;
  /// The wanted ones.
  std::vector<StoredFile> files_;
  /// The index that names the job, the other indexes, then the side files.
  std::vector<std::string> names_;
  /// In the order in which the format wrote them.
  std::vector<std::string> indexes_;
  Written written_;
};

}  // namespace

void require_storable(const Mesh& mesh) {
  if (mesh.stored().ranks() <= max_stored_ranks) return;
  throw Error(fmt::format("cannot write {}", to_string(mesh)),
              {.cause = fmt::format("a checkpoint has at most {} ranks", with_commas(max_stored_ranks))});
}

Destination Destination::from(const Registry& registry, const Data& output) {
  return {typed_location(registry, output.text("path")), output.flag("force"), output.flag("sync", true),
          output["only_ranks"]};
}

Written write_payload(const Context& context, const Payload& payload, const Destination& destination) {
  return Writing(context, payload, destination).run();
}

}  // namespace shardwright
