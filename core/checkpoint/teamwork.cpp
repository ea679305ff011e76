#include "checkpoint/teamwork.hpp"

#include <fmt/format.h>

#include <map>
#include <shardwright/checked.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "checkpoint/identity.hpp"
#include "checkpoint/source_identity.hpp"
#include "storage/hash.hpp"
#include "transfer/file_order.hpp"
#include "transfer/joint_source.hpp"

namespace shardwright {
namespace {

constexpr std::size_t max_remarks = 8;

/// Without a tag all of a tensor is read, however little of it is written.
std::int64_t bytes_to_move(const Checkpoint& output, const StoredTensor& tensor, const std::vector<bool>& wanted) {
  std::int64_t written = 0;
  for (const Piece& piece : tensor.pieces) written += wanted[piece.file] ? count(piece.region) : 0;
  return bytes_of(tensor.dtype, output.tag ? written : std::max(written, count(tensor.shape)));
}

/// For each tensor, the one that it goes with: a quantised weight's scales need all that its codes need.
std::vector<std::size_t> leaders_of(const std::vector<std::shared_ptr<const Source>>& sources) {
  std::map<const void*, std::size_t> mains;
  for (std::size_t t = 0; t < sources.size(); ++t) {
    if (const auto* joint = dynamic_cast<const JointSource*>(sources[t].get()); joint != nullptr && joint->is_main())
      mains.emplace(joint->computation(), t);
  }
  std::vector<std::size_t> leaders;
  for (std::size_t t = 0; t < sources.size(); ++t) {
    const auto* joint = dynamic_cast<const JointSource*>(sources[t].get());
    leaders.push_back(joint != nullptr && mains.contains(joint->computation()) ? mains[joint->computation()] : t);
  }
  return leaders;
}

void add_remark(TeamReport& findings, std::string remark) {
  if (findings.remarks.size() < max_remarks) findings.remarks.push_back(std::move(remark));
}

/// Runs of pieces, each as its tensor, its first piece and its length, and then a checksum for each piece.
std::string packed_checksums(const Checkpoint& output, const std::vector<bool>& is_own,
                             const std::vector<bool>& is_summed) {
  std::vector<std::uint64_t> words;
  for (std::size_t t = 0; t < is_own.size(); ++t) {
    const std::vector<Piece>& pieces = output.tensors[t].pieces;
    std::size_t length_at = 0;
    for (std::size_t p = 0; is_own[t] && p < pieces.size(); ++p) {
      const std::optional<std::uint64_t>& checksum = pieces[p].checksum;
      if (!checksum || !is_summed[pieces[p].file]) {
        length_at = 0;
        continue;
      }
      if (length_at == 0) {
        words.insert(words.end(), {t, p, 0});
        length_at = words.size() - 1;
      }
      ++words[length_at];
      words.push_back(*checksum);
    }
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(std::uint64_t)};
}

void unpack_checksums(std::string_view bytes, Checkpoint& output) {
  std::vector<std::uint64_t> words(bytes.size() / sizeof(std::uint64_t));
  std::ranges::copy(bytes, reinterpret_cast<char*>(words.data()));
  for (std::size_t at = 0; at < words.size();) {
    std::vector<Piece>& pieces = output.tensors.at(words.at(at++)).pieces;
    const std::size_t first = words.at(at++);
    const std::size_t end = first + words.at(at++);
    for (std::size_t p = first; p < end; ++p) pieces.at(p).checksum = words.at(at++);
  }
}

}  // namespace

void require_same_source(const Context& context, const std::string& label, const Checkpoint& output) {
  if (context.processes.size() == 1) return;
  const std::string source = to_hex(checksum_of(known_contents(context)));
  const auto all = context.processes.gather(source + to_hex(checksum_of(layout_text(output))));
  for (std::size_t p = 1; p < all.size() && context.processes.is_first(); ++p) {
    if (!all[p].starts_with(source)) {
      throw Error(fmt::format("the processes do not see the same {}", label),
                  {.cause = fmt::format("process {} found other weights, or another config or adapter, than process "
                                        "0; the source changed while they were starting, or their copies differ",
                                        p),
                   .works = "the same command again, with a source that nothing is writing to"});
    }
    if (all[p] != all.front()) {
      throw Error("the processes would lay the output out differently",
                  {.cause = fmt::format("process {} has other settings, plugins or families than process 0", p),
                   .works = "the same command line and the same files on every machine"});
    }
  }
}

std::vector<bool> own_stretch(const ProcessGroup& processes, const Checkpoint& output,
                              const std::vector<std::shared_ptr<const Source>>& sources,
                              const std::vector<bool>& wanted) {
  std::vector<bool> is_own(output.tensors.size(), true);
  if (processes.size() == 1) return is_own;
  const std::vector<std::size_t> leaders = leaders_of(sources);
  Shape sizes(is_own.size());
  std::int64_t total_bytes = 0;
  for (std::size_t t = 0; t < is_own.size(); ++t) {
    const std::int64_t size = bytes_to_move(output, output.tensors[t], wanted);
    total_bytes = checked_add(total_bytes, size);
    sizes[leaders[t]] += size;
  }
  // One more, so that an empty tensor at the very end has a place too.
  const Range own = deal({0, total_bytes + 1}, static_cast<std::int64_t>(processes.size()),
                         static_cast<std::int64_t>(processes.index()));
  std::int64_t before = 0;
  for (const std::size_t t : in_file_order(output)) {
    const std::int64_t middle = before + sizes[t] / 2;
    is_own[t] = middle >= own.begin && middle < own.end;
    before += sizes[t];
  }
  for (std::size_t t = 0; t < is_own.size(); ++t) is_own[t] = is_own[leaders[t]];
  return is_own;
}

TeamReport gather_reports(ProcessGroup& processes, Checkpoint& output, const std::vector<bool>& is_own,
                          const std::vector<bool>& is_summed, const WriteReport& report) {
  TeamReport found{report.resumed_bytes};
  for (std::size_t t = 0; t < report.remarks.size(); ++t) {
    for (const std::string& remark : report.remarks[t])
      add_remark(found, fmt::format("{}: {}", output.tensors[t].name, remark));
    found.remark_count += std::ssize(report.remarks[t]);
  }
  const Data own{{"resumed", found.resumed_bytes}, {"remarks", found.remarks}, {"count", found.remark_count}};
  const auto all =
      processes.gather(processes.is_first() ? "" : own.json() + '\0' + packed_checksums(output, is_own, is_summed));
  for (std::size_t p = 1; p < all.size() && processes.is_first(); ++p) {
    const std::string_view message = all[p];
    const Data theirs = parse_json(message.substr(0, message.find('\0')), "a process's findings");
    found.resumed_bytes += theirs["resumed"].as_int();
    found.remark_count += theirs["count"].as_int();
    for (std::string& remark : theirs["remarks"].as_texts()) add_remark(found, std::move(remark));
    unpack_checksums(message.substr(message.find('\0') + 1), output);
  }
  return found;
}

}  // namespace shardwright
