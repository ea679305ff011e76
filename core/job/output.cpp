#include "job/output.hpp"

#include <fmt/format.h>

#include <set>
#include <utility>

#include "base/blame.hpp"
#include "base/checked.hpp"
#include "base/parse.hpp"
#include "base/text.hpp"
#include "formats/builtin.hpp"
#include "formats/side_files.hpp"
#include "job/config_update.hpp"
#include "job/storing.hpp"
#include "transfer/staging.hpp"
#include "transfer/writer.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t max_remarks = 8;

Error already_exists(const fs::path& path) {
  return Error(fmt::format("{} already exists", path.string()),
               {.works = "--force replaces it, once the new one is complete"});
}

/// One output on its way to disk.
class Writing {
 public:
  Writing(const Context& context, const Input& input, const PlannedModel& planned, const std::string& format,
          const std::optional<std::string>& tag)
      : context_(context),
        options_(context.settings["output"]),
        input_(input),
        planned_(planned),
        stored_(store(context, input, planned, format, tag.has_value())),
        plan_(stored_.model.plan),
        format_(context.registry().get<Format>(format, options_["format"].origin())),
        target_(options_.text("path")) {
    output_.metadata = input.checkpoint().metadata;
    output_.tag = tag;
    output_.entries = stored_.entries;
    output_.provenance = stored_.provenance;
    if (format == native_format) record_entries(output_);
    call_plugin<Format>(context.registry(), format,
                        [&](const Format& chosen) { chosen.arrange(plan_, options_, output_); });
    choose_files();
  }

  Written run() {
    for (const std::string& note : input_.checkpoint().notes) context_.work.note(note);
    for (const std::string& note : stored_.model.notes) context_.work.note(note);
    for (const std::string& note : output_.notes) context_.work.note(note);
    const bool sync = options_.flag("sync", true);
    const Written written = totals();
    // The first process makes the files and finishes them. In between, all write their own tensors into them.
    if (!context_.team.is_first()) {
      output_.folder = context_.team.broadcast({});
      copy_tensors(sync);
      return written;
    }
    Staging staging(target_, share_, sync);
    output_.folder = staging.folder();
    staging.require_space(written.bytes);
    for (std::size_t f = 0; f < wanted_.size(); ++f) {
      if (wanted_[f]) create(output_.files[f].name).reserve(output_.files[f].size_bytes);
    }
    copy_side_files();
    context_.team.broadcast(output_.folder);
    copy_tensors(sync);
    emit_descriptions();
    context_.work.advance(0);  // The last moment at which to stop.
    if (share_.empty()) {
      staging.publish(options_.flag("force"));
    } else {
      refuse_other_job();
      staging.publish_files(names_);
    }
    return written;
  }

 private:
  void choose_files() {
    wanted_.assign(output_.files.size(), true);
    const Data& only = options_["only_ranks"];
    if (only.is_null()) return;
    const Shape ranks = parse_number_ranges(only, plan_.mesh.ranks());
    share_ = fmt::format("ranks-{}", to_hex(checksum_of(number_ranges(ranks))));
    for (std::size_t f = 0; f < wanted_.size(); ++f) {
      const StoredFile& file = output_.files[f];
      if (!file.rank) throw Error("this format has no files for each rank", {.where = only.origin()});
      wanted_[f] = std::ranges::binary_search(ranks, *file.rank);
      if (wanted_[f] && fs::exists(target_ / file.name) && !options_.flag("force"))
        throw already_exists(target_ / file.name);
    }
    for (const std::string& name : context_.registry().names<Format>()) {
      const auto& other = context_.registry().get<Format>(name);
      if (fs::is_directory(target_) && other.recognise(target_) > format_.recognise(target_) && holds_weights(other)) {
        throw Error(fmt::format("{} holds a checkpoint in the format `{}`", target_.string(), name),
                    {.works = "another folder: --only-ranks never removes files"});
      }
    }
  }

  bool holds_weights(const Format& format) const {
    try {
      return !format.read(target_).files.empty();
    } catch (const Error&) {
      // Another machine has got as far as its first files.
      return false;
    }
  }

  Written totals() const {
    Written written;
    for (std::size_t f = 0; f < wanted_.size(); ++f) {
      if (wanted_[f]) written = {written.files + 1, checked_add(written.bytes, output_.files[f].size_bytes)};
    }
    for (const SideFile& side : input_.checkpoint().side_files)
      written.bytes = checked_add(written.bytes, side.size_bytes);
    return written;
  }

  File create(const std::string& name) {
    require_inside_folder(name, target_);
    if (created_.insert(name).second) names_.push_back(name);
    fs::create_directories((output_.folder / name).parent_path());
    return {output_.folder / name, File::Mode::create};
  }

  void copy_side_files() {
    const Checkpoint& source = input_.checkpoint();
    std::vector<SideFile> sides = source.side_files;
    std::ranges::sort(sides, {}, &SideFile::name);
    for (const SideFile& side : sides) {
      const File copy = create(side.name);
      std::uint64_t checksum =
          stream_side_file(source, side, [&](std::int64_t offset, std::span<const std::byte> bytes) {
            copy.write(offset, bytes);
            context_.work.advance(0);
          });
      if (const std::string problem = side_file_problem(source, side, checksum); !problem.empty()) {
        throw Error(fmt::format("{} is damaged", input_.label()),
                    {.cause = problem, .works = "restore the file; to change it, merge first"});
      }
      if (const std::string text = side.name == config_name ? updated_config(input_, planned_.plan, options_) : "";
          !text.empty()) {
        copy.write(0, bytes_in(text));
        fs::resize_file(copy.path(), text.size());
        checksum = checksum_of(text);
      }
      output_.side_files.push_back({side.name, copy.size(), checksum});
    }
  }

  /// Each tensor goes to the process that has least so far, so that only one reads it.
  std::vector<std::shared_ptr<const Source>> own_sources() const {
    std::vector<std::shared_ptr<const Source>> sources;
    Shape loads(context_.team.size());
    for (std::size_t t = 0; t < plan_.tensors.size(); ++t) {
      const auto least = std::ranges::min_element(loads);
      *least += bytes_of(plan_.tensors[t].dtype, count(plan_.tensors[t].shape));
      sources.push_back(std::cmp_equal(least - loads.begin(), context_.team.index()) ? stored_.model.sources[t]
                                                                                     : nullptr);
    }
    return sources;
  }

  /// Hands the first process the others' checksums. Returns what all the sources have to remark.
  std::vector<std::string> gather_findings(const std::vector<std::shared_ptr<const Source>>& sources) {
    std::vector<std::string> remarks;
    Data::List findings;
    for (std::size_t t = 0; t < sources.size(); ++t) {
      if (!sources[t]) continue;
      for (const std::string& remark : sources[t]->remarks())
        remarks.push_back(fmt::format("{}: {}", output_.tensors[t].name, remark));
      if (context_.team.is_first()) continue;
      Shape checksums;
      for (const Piece& piece : output_.tensors[t].pieces)
        checksums.push_back(static_cast<std::int64_t>(piece.checksum.value_or(0)));
      findings.push_back({{"tensor", t}, {"checksums", checksums}});
    }
    const auto messages = context_.team.gather(Data{{"remarks", remarks}, {"tensors", std::move(findings)}}.json());
    for (std::size_t p = 1; p < messages.size() && context_.team.is_first(); ++p) {
      const Data theirs = parse_json(messages[p], "a process's findings");
      for (std::string& remark : theirs["remarks"].as_texts()) remarks.push_back(std::move(remark));
      for (const Data& finding : theirs["tensors"].as_list()) {
        std::vector<Piece>& pieces = output_.tensors.at(finding["tensor"].as_int()).pieces;
        for (std::size_t i = 0; i < pieces.size(); ++i) {
          if (pieces[i].checksum) pieces[i].checksum = finding["checksums"].as_list().at(i).as_int();
        }
      }
    }
    return remarks;
  }

  void copy_tensors(bool sync) {
    const auto sources = own_sources();
    write_tensors(output_, sources, {.wanted = wanted_, .sync = sync}, context_.work);
    for (std::size_t t = 0; t < input_.sources().size() && !output_.tag; ++t) input_.sources()[t]->finish();
    for (const auto& source : stored_.training_sources) source->finish();
    // The first process's own sync does not reach what another machine has cached.
    for (std::size_t f = 0; f < wanted_.size() && sync && !context_.team.is_first(); ++f) {
      if (wanted_[f]) File(output_.folder / output_.files[f].name, File::Mode::write).sync();
    }
    const std::vector<std::string> remarks = gather_findings(sources);
    for (std::size_t r = 0; r < std::min(remarks.size(), max_remarks); ++r) context_.work.note(remarks[r]);
    if (remarks.size() > max_remarks)
      context_.work.note(fmt::format("and the like for {} more tensors", remarks.size() - max_remarks));
  }

  void emit_descriptions() {
    std::set<std::string> unwanted;
    for (std::size_t f = 0; f < wanted_.size(); ++f) {
      if (!wanted_[f]) unwanted.insert(output_.files[f].name);
    }
    format_.describe(plan_, output_, [&](const std::string& name, std::int64_t offset, std::string_view bytes) {
      if (unwanted.contains(name)) return;
      if (!created_.contains(name)) indexes_.push_back(name);
      create(name).write(offset, bytes_in(bytes));
    });
  }

  /// Machines that fill one folder write the same index, byte for byte.
  void refuse_other_job() const {
    const auto contents = [](const fs::path& path) {
      const File file(path, File::Mode::read);
      return file.read_text(0, file.size());
    };
    for (const std::string& name : indexes_) {
      if (options_.flag("force") || !fs::exists(target_ / name) ||
          contents(target_ / name) == contents(output_.folder / name))
        continue;
      throw Error(fmt::format("{} holds another job's files", target_.string()),
                  {.cause = fmt::format("its {} describes another layout, or other weights", name),
                   .works = "another folder, or --force on every machine"});
    }
  }

  const Context& context_;
  const Data& options_;
  const Input& input_;
  const PlannedModel& planned_;
  Stored stored_;
  const Plan& plan_;
  const Format& format_;
  fs::path target_;
  Checkpoint output_;
  std::vector<bool> wanted_;
  /// Not empty if only some ranks are written.
  std::string share_;
  /// The files made, in order.
  std::vector<std::string> names_;
  std::set<std::string> created_;
  std::vector<std::string> indexes_;
};

}  // namespace

void guard_output(const Context& context, const Input& input, const fs::path& target, bool is_replaceable) {
  const Data& options = context.settings["output"];
  const auto refuse = [&](const std::string& cause) {
    return Error(fmt::format("cannot write to {}", target.string()),
                 {.where = options["path"].origin(), .cause = cause, .works = "another output"});
  };
  const Checkpoint& source = input.checkpoint();
  // A lone file may have its output beside it.
  const fs::path whole_source = source.plan ? source.folder : input.path();
  const bool inside = lies_within(target, whole_source);
  if (const bool around = lies_within(whole_source, target); inside || around) {
    const char* relation = around ? "contains" : "lies inside";
    throw refuse(fmt::format("it {} the source, {}", inside && around ? "is" : relation, whole_source.string()));
  }
  if (!is_occupied(target)) return;
  std::vector<std::pair<std::string, fs::path>> files;
  for (const StoredFile& file : source.files) files.emplace_back(file.name, source.folder / file.name);
  for (const SideFile& file : source.side_files) files.emplace_back(file.name, path_of(source, file));
  for (const auto& [name, path] : files) {
    if (lies_within(path, target)) throw refuse(fmt::format("it contains what the source's {} links to", name));
  }
  if (options.has("only_ranks")) return;
  if (lies_within(fs::current_path(), target)) throw refuse("replacing it would delete the current folder");
  if (context.settings.has("job_file") && lies_within(context.settings.text("job_file"), target))
    throw refuse("replacing it would delete the job file");
  if (!options.flag("force") && !is_replaceable) throw already_exists(target);
}

Written write_checkpoint(const Context& context, const Input& input, const PlannedModel& planned,
                         const std::string& format, const std::optional<std::string>& tag) {
  return Writing(context, input, planned, format, tag).run();
}

}  // namespace shardwright
