// Stored tensors that are more than views of the model's: wider, repeated, or computed (docs/namings.md#recasting).
#pragma once

#include <shardwright/state_dict.hpp>

#include "checkpoint/namings/naming.hpp"
#include "transfer/stored_source.hpp"

namespace shardwright {

/// In a checkpoint's metadata, as JSON: what the model had that its stored tensors no longer show.
inline constexpr const char* given_key = "shardwright_given";

/// An entry's keys of these names, computed for one stored tensor.
struct Recasting {
  // Of each logical tensor, before it takes its place.
  std::optional<DType> dtype{};
  std::optional<DType> from{};
  std::optional<std::int64_t> scalar{};
  Shape repeated{};
  Data values{};
  Data restored{};
  // Of the places.
  std::int64_t per = 1;
  bool is_shared = false;
  bool is_uncut = false;
  // Of the whole, once it is put together.
  bool is_turned = false;
  bool is_squeezed = false;
  bool is_summed = false;
};

Recasting recasting_of(const Convention& convention, const Convention::Match& match);

/// One logical tensor in a stored one.
struct Recast {
  Recast(const Convention& convention, const Convention::Match& match, Recasting recasting, std::string logical_name);

  std::string name;
  Recasting how;
  /// How often each element occurs along each dim; empty for once.
  Shape repeats;
  /// Of its weight, if the entry gives them.
  Data rows;

  /// Whether the stored values are the logical ones, unless `given` says otherwise.
  bool is_plain() const { return repeats.empty() && !how.scalar && !how.from && how.restored.is_null(); }
  /// The logical tensor, ready for its place.
  StateDict::Tensor stored(const StateDict::Tensor& logical) const;
  /// What `recovered` must be told in order to give this tensor back exactly. Null if nothing.
  Data given(const StateDict::Tensor& logical) const;
  /// The logical tensor, from what lies in its place.
  StateDict::Tensor recovered(const StateDict::Tensor& held, const Data& given) const;
};

/// Turns, squeezes or extends a tensor that has been put together.
void finish_stored(const Recasting& recasting, std::int64_t tp, StateDict::Tensor& tensor);
/// The reverse, for pieces. Throws if the later ranks' terms of a sum are not zero.
StoredTensor unfinished(const Recasting& recasting, std::int64_t tp, const std::shared_ptr<const OpenCheckpoint>& files,
                        StoredTensor tensor);

}  // namespace shardwright
