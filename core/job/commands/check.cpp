// check: one checkpoint's integrity, and its values against another's.
#include <fmt/format.h>

#include <map>
#include <mutex>

#include "base/buffer.hpp"
#include "base/text.hpp"
#include "formats/side_files.hpp"
#include "job/input.hpp"
#include "transfer/bands.hpp"
#include "transfer/convert.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t max_problems_shown = 30;

using Problems = std::vector<std::string>;

/// A tensor to read, and the one to compare it with, if any.
struct Pair {
  const StoredTensor* tensor;
  const StoredSource* source;
  const StoredTensor* other_tensor = nullptr;
  const StoredSource* other_source = nullptr;
  Difference difference{};
};

void check_files(const Input& input, Problems& problems) {
  const Checkpoint& checkpoint = input.checkpoint();
  if (const std::string missing = input.absence(); !missing.empty()) {
    problems.push_back(fmt::format("{}: {}", input.label(), missing));
  } else {
    input.require_weights();
  }
  for (const SideFile& side : checkpoint.side_files) {
    if (!side.checksum) continue;
    std::string problem =
        fs::exists(checkpoint.folder / side.name)
            ? side_file_problem(checkpoint, side, stream_side_file(checkpoint, side, [](auto, auto) {}))
            : fmt::format("{} is missing", (checkpoint.folder / side.name).string());
    if (!problem.empty()) problems.push_back(std::move(problem));
  }
}

void match_tensors(std::vector<Pair>& pairs, const Input& input, const Input& other, Problems& problems) {
  std::map<std::string, std::size_t> unmatched;
  for (std::size_t t = 0; t < other.sources().size(); ++t) unmatched[other.checkpoint().tensors[t].name] = t;
  for (Pair& pair : pairs) {
    const auto number = unmatched.extract(pair.tensor->name);
    const StoredTensor* theirs = number ? &other.checkpoint().tensors[number.mapped()] : nullptr;
    if (theirs == nullptr) {
      problems.push_back(fmt::format("{}: it is missing from {}", pair.tensor->name, other.label()));
    } else if (theirs->shape != pair.tensor->shape) {
      problems.push_back(fmt::format("{}: its shape is {}, against {}", theirs->name, bracketed(pair.tensor->shape),
                                     bracketed(theirs->shape)));
    } else if (theirs->dtype != pair.tensor->dtype &&
               !(is_convertible(theirs->dtype) && is_convertible(pair.tensor->dtype))) {
      problems.push_back(fmt::format("{}: its dtype is {}, against {}", theirs->name, name_of(pair.tensor->dtype),
                                     name_of(theirs->dtype)));
    } else {
      pair.other_tensor = theirs;
      pair.other_source = other.sources()[number.mapped()].get();
    }
  }
  for (const auto& entry : unmatched)
    problems.push_back(fmt::format("{}: it is missing from {}", entry.first, input.label()));
}

/// With `rounded`, the job itself cast the weights, so the other side is rounded in the same way first.
void read_all(std::vector<Pair>& pairs, bool rounded, Work& work) {
  std::vector<Bands> bands;
  bands.reserve(pairs.size());
  for (const Pair& pair : pairs) bands.emplace_back(pair.tensor->shape, pair.tensor->dtype);
  std::vector<std::array<Buffer, 3>> scratch(work.threads());
  std::mutex mutex;
  for_each_band(bands, "checking", work, [&](std::size_t t, const Region& band, std::size_t thread) {
    Pair& pair = pairs[t];
    const DType dtype = pair.tensor->dtype;
    const std::span<std::byte> ours = scratch[thread][0].take(bytes_of(dtype, count(band)));
    pair.source->read(band, ours);
    if (pair.other_source == nullptr) return;
    DType other_dtype = pair.other_tensor->dtype;
    std::span<std::byte> theirs = scratch[thread][1].take(bytes_of(other_dtype, count(band)));
    pair.other_source->read(band, theirs);
    if (rounded && other_dtype != dtype) {
      const std::span<std::byte> converted = scratch[thread][2].take(std::ssize(ours));
      convert(std::exchange(other_dtype, dtype), std::exchange(theirs, converted), dtype, converted);
    }
    const Difference difference = Difference::between(dtype, ours, other_dtype, theirs);
    const std::lock_guard lock(mutex);
    pair.difference += difference;
  });
}

void add_damage(const Input& input, Problems& problems) {
  for (const auto& source : input.sources()) {
    for (std::string& problem : source->problems()) problems.push_back(std::move(problem));
  }
}

std::string verdict(const Input& input, const Input* other, const Problems& problems, std::int64_t bytes) {
  if (!problems.empty()) {
    std::string text = fmt::format("{}: {}{}\n", input.label(), plural(std::ssize(problems), "problem"),
                                   other != nullptr ? " against " + other->label() : "");
    for (std::size_t p = 0; p < std::min(problems.size(), max_problems_shown); ++p) text += "  " + problems[p] + "\n";
    if (problems.size() > max_problems_shown)
      text += fmt::format("  and {} more, which --json lists\n", problems.size() - max_problems_shown);
    return text;
  }
  const auto& tensors = input.checkpoint().tensors;
  const bool has_checksums = !tensors.front().pieces.empty() && tensors.front().pieces.front().checksum;
  const std::string size = fmt::format("{}, {}", plural(std::ssize(tensors), "tensor"), human_bytes(bytes));
  if (other != nullptr) return fmt::format("{} equals {}: {}\n", input.label(), other->label(), size);
  return fmt::format("{} is {}: {}\n", input.label(),
                     has_checksums ? "intact" : "complete (its format has no checksums)", size);
}

}  // namespace

Result check_command(const Context& context) {
  const Input input(context, "model", {.throw_on_damage = false});
  const auto other = context.settings.has("against")
                         ? std::make_unique<Input>(context, "against", ReadOptions{.throw_on_damage = false})
                         : nullptr;
  Problems problems;
  check_files(input, problems);
  if (other) check_files(*other, problems);

  std::vector<Pair> pairs;
  std::int64_t bytes = 0;
  for (std::size_t t = 0; t < input.sources().size(); ++t) {
    const StoredTensor& tensor = input.checkpoint().tensors[t];
    pairs.push_back({&tensor, input.sources()[t].get()});
    bytes += bytes_of(tensor.dtype, count(tensor.shape));
  }
  // With a rank missing, every tensor would only repeat that news.
  if (input.checkpoint().absent.empty() && (!other || other->checkpoint().absent.empty())) {
    if (other) match_tensors(pairs, input, *other, problems);
    read_all(pairs, context.settings["output"].has("dtype"), context.work);
    add_damage(input, problems);
    if (other) add_damage(*other, problems);
  }
  for (const Pair& pair : pairs) {
    if (pair.difference.elements == 0) continue;
    const bool same_dtype = pair.tensor->dtype == pair.other_tensor->dtype;
    problems.push_back(fmt::format(
        "{}: {}{}", pair.tensor->name, to_string(pair.difference),
        same_dtype ? ""
                   : fmt::format(" ({} against {})", name_of(pair.tensor->dtype), name_of(pair.other_tensor->dtype))));
  }
  return {problems.empty(),
          {{"ok", problems.empty()}, {"tensors", pairs.size()}, {"bytes", bytes}, {"problems", problems}},
          verdict(input, other.get(), problems, bytes)};
}

}  // namespace shardwright
