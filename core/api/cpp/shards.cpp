#include <fmt/format.h>

#include <shardwright/shards.hpp>
#include <shardwright/text.hpp>
#include <shardwright/work.hpp>
#include <utility>

#include "api/cpp/disk_errors.hpp"
#include "api/cpp/held_shard.hpp"
#include "api/cpp/standing_job.hpp"
#include "checkpoint/dropping.hpp"
#include "checkpoint/native/native.hpp"
#include "checkpoint/writing.hpp"
#include "job/sides.hpp"
#include "job/storing.hpp"
#include "job/weights.hpp"
#include "settings/settings.hpp"
#include "storage/connections.hpp"
#include "transfer/streaming.hpp"

namespace shardwright {
namespace {

/// A larger shard is worth its own round trips, and goes straight into the caller's buffer.
constexpr std::int64_t max_expected_shard_bytes = 32 << 20;

void require_size(const PlannedTensor& tensor, const Shape& shape, std::size_t given) {
  const std::int64_t needed = bytes_of(tensor.dtype, count(shape));
  if (std::cmp_equal(given, needed)) return;
  throw Error(fmt::format("the buffer for {} has {} bytes, but {} {} takes {}", tensor.name, given,
                          name_of(tensor.dtype), bracketed(shape), needed));
}

Conversion conversion_for_shards(const Context& context, Input& input) {
  input.require_convertible();
  context.ask<Auditor>().require_complete(input);
  if (input.is_repacked()) return repacked(context, input, HeadCopy::keep);
  const Model model = input.prepared(Joining::carry);
  return {model, converted(context, input, model, HeadCopy::keep)};
}

}  // namespace

struct Shards::State : StandingJob {
  State(const Host& host, const Job& job)
      : StandingJob(host, job.settings(host)),
        input(context, "model", {.compare_replicas = false}),
        conversion(conversion_for_shards(context, input)),
        plan(input.plan_of(conversion.model)),
        tensors(tensors_of(conversion.model)),
        described(std::move(conversion.state)) {
    for (const std::string& note : plan.notes) work.note(note);
    described.account.add(account);
    leave_out_training_state(input, "which Shards does not hold", described.account);
    drop_files(host.registry(), described, settings["drop"].as_texts());
    for (const PlannedTensor& tensor : plan.tensors) numbers.emplace(tensor.name, numbers.size());
  }

  Input input;
  Conversion conversion;
  Plan plan;
  /// One for each of the plan's.
  std::vector<std::shared_ptr<const Parameter>> tensors;
  /// All that a save writes, but for the values.
  StateDict described;
  std::map<std::string, std::size_t> numbers;
};

Shards::Shards(const Host& host, const Job& job) try {
  with_connections([&] { state_ = std::make_unique<State>(host, job); });
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}
Shards::~Shards() = default;

const Plan& Shards::plan() const { return state_->plan; }

const Account& Shards::account() const { return state_->described.account; }
const std::vector<std::string>& Shards::notes() const { return state_->hearing.notes(); }

const PlannedTensor& Shards::tensor(const std::string& name) const {
  if (state_->numbers.contains(name)) return plan().tensors[state_->numbers.at(name)];
  std::vector<std::string> names;
  for (const PlannedTensor& tensor : plan().tensors) names.push_back(tensor.name);
  const std::string close = plan().ties.contains(name) ? plan().ties.at(name) : nearest(name, names);
  throw Error(fmt::format("the model has no tensor `{}`", name),
              {.works = close.empty() ? some_of(names) : fmt::format("did you mean `{}`?", close)});
}

Region Shards::region(const std::string& name, std::int64_t rank) const {
  if (auto held = plan().region(tensor(name), rank)) return std::move(*held);
  throw Error(fmt::format("rank {} holds nothing of {}", rank, name),
              {.cause = tensor(name).member.is_on(plan().mesh, rank)
                            ? fmt::format("that tensor is on stage {}", number_ranges(tensor(name).stages))
                            : fmt::format("that tensor is dealt to other ranks along {}",
                                          shardwright::join(tensor(name).member.axes, " × "))});
}

TransferSide Shards::side() const { return planned_side(state_->context, state_->input, plan(), state_->described); }

void Shards::load(std::int64_t rank, const Buffers<std::byte>& shards, const Callbacks& callbacks) const try {
  const std::vector<std::pair<std::string, std::span<std::byte>>> wanted(shards.begin(), shards.end());
  std::vector<Region> regions;
  // Each shard is one band, since its checksums are judged as it is read.
  std::vector<Bands> bands;
  for (const auto& [name, buffer] : wanted) {
    require_size(tensor(name), shape_of(regions.emplace_back(region(name, rank))), buffer.size());
    bands.emplace_back(Shape{std::ssize(buffer)}, DType::u8, std::ssize(buffer));
  }
  Work work(state_->work.threads(), callbacks);
  const CurrentWork current(&work);
  const Weights weights(state_->input, plan(), work);
  const auto parameter = [&](std::size_t i) -> const Parameter& {
    return *state_->tensors[state_->numbers.at(wanted[i].first)];
  };
  const auto expect = [&](std::size_t i, const Region& /*band*/, ReadPlan& plan) {
    if (std::ssize(wanted[i].second) <= max_expected_shard_bytes) weights.expect(parameter(i), rank, regions[i], plan);
  };
  const auto visit = [&](std::size_t i, const Region& /*band*/, std::size_t /*thread*/) {
    weights.read_stored(parameter(i), rank, regions[i], wanted[i].second);
  };
  for_each_band(bands, {"loading", expect, visit}, work);
  state_->input.require_unchanged();
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}

void Shards::save(std::int64_t rank, const Buffers<const std::byte>& shards, const std::filesystem::path& folder,
                  const std::string& tag, const Callbacks& callbacks) const try {
  for (const auto& [name, buffer] : shards) require_size(tensor(name), shape_of(region(name, rank)), buffer.size());
  StateDict held = state_->described;
  for (std::size_t t = 0; t < held.tensors.size(); ++t) {
    const PlannedTensor& tensor = plan().tensors[t];
    const std::optional<Region> own = plan().region(tensor, rank);
    if (own && !shards.contains(tensor.name))
      throw Error(fmt::format("rank {} cannot be saved without its shard of {}", rank, tensor.name));
    const auto fetch = [&shards, &tensor](Range bytes, Buffer& /*spare*/) {
      return slice(shards.at(tensor.name), bytes.begin, bytes.size());
    };
    held.tensors[t].source = std::make_shared<HeldShard>(tensor.dtype, own.value_or(Region{}), fetch);
  }
  Destination destination = Destination::from(state_->context.registry, state_->settings["output"]);
  destination.only_ranks = plan().mesh.stored_rank(rank);
  destination.tag = tag;
  Work work(state_->work.threads(), callbacks);
  const CurrentWork current(&work);
  ProcessGroup alone;
  // The values are the caller's, so the checkpoint that they once came from may have changed or gone.
  Originals originals = state_->originals.unwatched();
  Account account;
  const Context context{state_->context.registry, state_->settings, work, alone, originals, account};
  Payload payload = payload_of(context, state_->input, native_format, std::move(held), plan());
  with_connections([&] {
    destination.path = typed_location(state_->context.registry, folder);
    write_payload(context, payload, destination);
  });
} catch (const std::filesystem::filesystem_error& problem) {
  throw as_error(problem);
}

void Shards::cut(const std::string& name, std::int64_t rank, std::span<const std::byte> whole,
                 std::span<std::byte> shard) const {
  const PlannedTensor& all = tensor(name);
  const Region own = region(name, rank);
  require_size(all, all.shape, whole.size());
  require_size(all, shape_of(own), shard.size());
  copy_region(own, all.dtype, shardwright::whole(all.shape), whole, own, shard);
}

void Shards::join(const std::string& name, std::int64_t rank, std::span<const std::byte> shard,
                  std::span<std::byte> whole) const {
  const PlannedTensor& all = tensor(name);
  const Region own = region(name, rank);
  require_size(all, all.shape, whole.size());
  require_size(all, shape_of(own), shard.size());
  copy_region(own, all.dtype, own, shard, shardwright::whole(all.shape), whole);
}

}  // namespace shardwright
