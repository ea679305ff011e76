#include <fmt/format.h>

#include <set>
#include <shardwright/merged.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>
#include <shardwright/work.hpp>
#include <utility>

#include "api/cpp/disk_errors.hpp"
#include "api/cpp/standing_job.hpp"
#include "checkpoint/dropping.hpp"
#include "checkpoint/side_files.hpp"
#include "job/arranging.hpp"
#include "job/storing.hpp"
#include "settings/settings.hpp"
#include "storage/connections.hpp"
#include "transfer/streaming.hpp"

namespace shardwright {
namespace {

/// Worth a thread of its own.
constexpr std::int64_t merged_band_bytes = 4 << 20;

/// A layout, or a format, would be passed over.
void refuse_layout(const Data& settings) {
  for (const char* key : {"mesh", "pipeline", "patterns", "rule", "strategy", "output.format", "output.names"}) {
    if (setting_at(settings, key).is_null()) continue;
    throw Error(fmt::format("a merged model takes no `{}`", key),
                {.cause = "its tensors are whole, and under the model's own names", .works = "leave it out"});
  }
}

StateDict merged_state(const Context& context, Input& input) {
  refuse_layout(context.settings);
  StateDict state = conversion_to(context, input, context.ask<ModelLibrary>().format(), false).state;
  leave_out_training_state(input, "which is no part of the model", state.account);
  drop_files(context.registry, state, context.settings["drop"].as_texts());
  require_settled(context.registry, state.account, input.setting("drop"));
  state.account.add(context.account);
  return state;
}

bool has_all_of(const StateDict& state, const StateDict& held) {
  std::set<std::string_view> names;
  for (const StateDict::Tensor& tensor : state.tensors) names.insert(tensor.name);
  return std::ranges::all_of(held.tensors, [&](const StateDict::Tensor& one) { return names.contains(one.name); });
}

/// The caller's shapes show whether the checkpoint is complete, so no config need.
StateDict state_like(const Context& context, Input& input, const StateDict& held) {
  input.require_weights();
  input.require_convertible();
  StateDict state = converted(context, input, input.whole(), HeadCopy::keep);
  if (state.config.is_null()) state.config = held.config;
  arrange_like(context, state, held);
  // The caller's may be part of this model, or the other way round. Then the names differ by a prefix.
  if (!has_all_of(state, held) && !input.is_adapter() && !input.is_live()) arrange(context, state, Form::in_memory);
  for (const StateDict::Tensor& item : input.state().tensors) {
    if (item.is_training_state && item.source) state.tensors.push_back(item);
  }
  state.account.add(context.account);
  return state;
}

bool is_within(const Ranges& ranges, std::int64_t size) {
  std::int64_t least = 0;
  for (const Range& range : ranges) {
    if (range.begin < least || range.end <= range.begin || range.end > size) return false;
    least = range.end + 1;
  }
  return true;
}

void require_region(const StateDict::Tensor& tensor, const Region& region, std::size_t given_bytes) {
  if (!std::ranges::equal(region, tensor.shape, is_within)) {
    throw Error(fmt::format("that is no region of {}, whose shape is {}", tensor.name, bracketed(tensor.shape)),
                {.works = "for each dim, ascending ranges within its size"});
  }
  const auto cuts_byte = [&](const Range& range) {
    return range.begin * bits_of(tensor.dtype) % 8 != 0 || range.end * bits_of(tensor.dtype) % 8 != 0;
  };
  if (region != whole(tensor.shape) && std::ranges::any_of(region.back(), cuts_byte))
    throw Error(fmt::format("the region cuts through a byte of {}, which is {}", tensor.name, name_of(tensor.dtype)));
  if (const std::int64_t needed = bytes_of(tensor.dtype, count(region)); std::cmp_not_equal(given_bytes, needed)) {
    throw Error(fmt::format("the buffer for {} has {} bytes, but {} {} takes {}", tensor.name, given_bytes,
                            name_of(tensor.dtype), bracketed(shape_of(region)), needed));
  }
}

void read_in_bands(const std::vector<const StateDict::Tensor*>& tensors, std::span<const Merged::Part> parts,
                   std::size_t threads) {
  std::vector<Bands> bands;
  std::int64_t total_bands = 0;
  for (std::size_t p = 0; p < parts.size(); ++p)
    total_bands += bands.emplace_back(shape_of(parts[p].region), tensors[p]->dtype, merged_band_bytes).size();
  if (total_bands == 1 && parts.size() == 1) return tensors[0]->source->read(parts[0].region, parts[0].out);
  const auto expect = [&](std::size_t p, const Region& band, ReadPlan& plan) {
    tensors[p]->source->expect(part_at(parts[p].region, tensors[p]->dtype, band).region, plan);
  };
  const auto visit = [&](std::size_t p, const Region& band, std::size_t /*thread*/) {
    const auto [region, bytes] = part_at(parts[p].region, tensors[p]->dtype, band);
    tensors[p]->source->read(region, parts[p].out.subspan(bytes.begin, bytes.size()));
  };
  const Callbacks none;
  Work work(threads, none);
  for_each_band(bands, {"", expect, visit}, work);
}

}  // namespace

struct Merged::State : StandingJob {
  State(const Host& host, const Job& job, const StateDict* held)
      : StandingJob(host, job.settings(host, "merge")),
        input(context, "model", {.compare_replicas = settings.has("replicas"), .defers_checksums = true}),
        contents(held != nullptr ? state_like(context, input, *held) : merged_state(context, input)) {
    for (const StateDict::Tensor& tensor : contents.tensors) by_name.emplace(tensor.name, &tensor);
  }

  Input input;
  StateDict contents;
  std::map<std::string, const StateDict::Tensor*> by_name;
};

Merged::Merged(const Host& host, const Job& job) try {
  with_connections([&] { state_ = std::make_unique<State>(host, job, nullptr); });
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}
Merged::Merged(const Host& host, const Job& job, const StateDict& held) try {
  with_connections([&] { state_ = std::make_unique<State>(host, job, &held); });
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}
Merged::~Merged() = default;

const StateDict& Merged::state() const { return state_->contents; }
const std::vector<std::string>& Merged::notes() const { return state_->hearing.notes(); }

const StateDict::Tensor& Merged::tensor(const std::string& name) const {
  if (const auto found = state_->by_name.find(name); found != state_->by_name.end()) return *found->second;
  std::vector<std::string> names;
  for (const StateDict::Tensor& tensor : state().tensors) names.push_back(tensor.name);
  const std::string close = nearest(name, names);
  throw Error(fmt::format("the model has no tensor `{}`", name),
              {.works = close.empty() ? some_of(names) : fmt::format("did you mean `{}`?", close)});
}

void Merged::read(const std::string& name, const Region& region, std::span<std::byte> out, Verifying when) const {
  read(std::array{Part{name, region, out}}, when);
}

void Merged::read(std::span<const Part> parts, Verifying when) const try {
  std::vector<const StateDict::Tensor*> tensors;
  for (const Part& part : parts)
    require_region(*tensors.emplace_back(&tensor(part.name)), part.region, part.out.size());
  read_in_bands(tensors, parts, state_->work.threads());
  if (when == Verifying::now) verify();
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}

void Merged::verify() const try {
  const Input& input = state_->input;
  const Callbacks none;
  Work work(state_->work.threads(), none);
  input.open()->finish(work);
  // Only the read that completes a checksum hears that it fails, and others may have had the rest of its bytes.
  if (input.open()->verifier.has_found_damage())
    throw Error(fmt::format("{} is damaged", input.label()), {.cause = "a checksum has failed in an earlier read"});
  input.require_unchanged();
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}

std::string Merged::file(const std::string& name) const try {
  if (const SideFile* side = state().file(name)) return verified_contents(*side);
  throw Error(fmt::format("the model has no file `{}`", name));
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}

}  // namespace shardwright
