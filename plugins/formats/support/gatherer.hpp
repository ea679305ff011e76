// Builds a Checkpoint from what its files hold.
#pragma once

#include <functional>
#include <set>
#include <shardwright/format.hpp>
#include <shardwright/location.hpp>
#include <shardwright/training_state.hpp>
#include <unordered_map>

#include "archive.hpp"

namespace shardwright {

/// The keys and list positions that lead into a nested state.
using StatePath = Data::List;

/// Visits the leaves of a nested state as torch's DCP sees them: it enters mappings, and lists that hold tensors
/// or mappings.
void for_each_leaf(const pickle::Value& state, StatePath path,
                   const std::function<void(const StatePath&, const pickle::Value&)>& visit);

/// The numbers in `name` if it fits `pattern`, in which each `#` is a number.
std::optional<Shape> numbers_in(std::string_view name, std::string_view pattern);
/// The names in a folder that fit a pattern, with their numbers, in natural order. None if it is no folder.
std::vector<std::pair<std::string, Shape>> numbered_files(const Location& folder, std::string_view pattern);
/// A number with zeros before it.
std::string padded(std::int64_t number, std::size_t digits);

Region box(const Shape& offsets, const Shape& sizes);

/// Gives equal regions one copy.
class SharedRegions {
 public:
  CopyOnWrite<Region> of(CopyOnWrite<Region> region) { return *regions_.insert(std::move(region)).first; }

 private:
  std::set<CopyOnWrite<Region>> regions_;
};

/// Adds the plan's tensors to an output. `pieces_of` is asked once for tensors that are alike.
void add_planned_tensors(const Plan& plan, Checkpoint& output,
                         const std::function<std::vector<Piece>(const PlannedTensor&)>& pieces_of);

/// For an output whose file r is rank r's: a piece for each rank's shard of each tensor, not yet at an offset.
void add_pieces_by_rank(const Plan& plan, Checkpoint& output);

class Gatherer {
 public:
  explicit Gatherer(const Location& folder, std::string naming = {});

  Checkpoint& checkpoint() { return checkpoint_; }
  Provenance& provenance() { return *checkpoint_.provenance; }
  Location path_of(std::size_t file) const { return checkpoint_.folder / checkpoint_.files[file].name; }

  /// Lists a file as present and returns its number, or lists it as absent.
  std::optional<std::size_t> add_file(const std::string& name, std::optional<std::int64_t> rank = {});
  /// The same, and gives `use` the archive in a file that is present. What that throws names the file.
  /// Within side_by_side(), it changes nothing before its turn.
  void add_archive(const std::string& name, std::optional<std::int64_t> rank,
                   const std::function<void(const torch::Archive&, std::size_t file)>& use,
                   const AwaitTurn& await_turn = {});
  /// The same for each rank in turn, unless its file's name is empty. The files are fetched side by side, and several
  /// threads call `name_of`.
  void add_archives(Range ranks, const std::function<std::string(std::int64_t rank)>& name_of,
                    const std::function<void(const torch::Archive&, std::int64_t rank, std::size_t file)>& use);
  /// Lists those of the format's other files that exist, so that they do not travel as side files.
  void claim(const std::vector<std::string>& names);

  /// The tensor at `path`, made if it is new. Throws if an earlier file gave it another dtype or shape.
  StoredTensor& tensor(const StatePath& path, DType dtype, const Shape& shape);
  SharedRegions& regions() { return regions_; }
  void add_whole(const StatePath& path, const torch::Tensor& tensor, std::size_t file);
  /// A value that is no tensor, to be carried over. Each further copy is compared with the first.
  void add_value(const StatePath& path, const opcodes::Code& value, std::size_t file);
  /// A tensor or any other value. One that cannot be read fails only the work that needs it.
  void add_leaf(const StatePath& path, const pickle::Value& leaf, const torch::Archive& archive, std::size_t file);
  /// Every leaf below `state`.
  void add_state(const StatePath& path, const pickle::Value& state, const torch::Archive& archive, std::size_t file);
  void add_problem(const StatePath& path, const std::string& problem);

  /// For a file that is many zips end to end, or none. A file that is one zip needs no call: its CRCs are found.
  void add_crcs(std::size_t file, const std::vector<zip::Record>& records);

  /// These write to the checkpoint's account, once, however many ranks' files repeat the same thing.
  void leave_out(const std::string& name, const std::string& why);
  void object(const std::string& name, const std::string& why, const std::string& works = {});
  /// Accounts for each key of `state` that `is_read` denies. Bookkeeping is left out. Weights, which a training script
  /// may have added to the state, are an objection.
  void account_for_other_keys(const pickle::Value& state, const std::function<bool(const std::string&)>& is_read);
  /// Tells the user something once. What is left out or changed belongs in the account.
  void note(const std::string& text);
  Checkpoint finish();

 private:
  void account_for_tensors_in(const StatePath& path, const std::string& holder);

  Checkpoint checkpoint_;
  std::unordered_map<std::string, std::size_t> numbers_;
  SharedRegions regions_;
  std::set<std::size_t> files_with_crcs_;
  std::set<std::pair<std::string, std::string>> accounted_;
  std::size_t value_bytes_ = 0;
};

}  // namespace shardwright
