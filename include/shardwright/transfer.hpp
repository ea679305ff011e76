// The copies that take tensors from one layout to another, as plain data for a transport of the caller's own.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <shardwright/data.hpp>
#include <shardwright/plan.hpp>
#include <string>
#include <vector>

namespace shardwright {

class Host;
class Job;

/// Where a box of a logical tensor lies in a tensor that ranks hold. Fusing, stacking, interleaving and transposing
/// all come down to these.
struct Patch {
  /// The indices `begin`, `begin + step`, and so on. They are those from `logical_begin` on of one logical dim; or
  /// with -1 there is one, such as an expert's number.
  struct Stretch {
    std::int64_t begin = 0;
    std::int64_t size = 0;
    std::int64_t step = 1;
    std::int64_t logical_dim = -1;
    std::int64_t logical_begin = 0;

    auto operator<=>(const Stretch&) const = default;
  };

  /// Empty for zeros, such as padding.
  std::string logical;
  Shape logical_shape;
  /// One for each dim of the tensor that is held.
  std::vector<Stretch> dims;
  /// If not empty, what is held for each logical value `x`.
  std::string values{};

  bool operator==(const Patch&) const = default;
};

/// The tensors at one end of a transfer, and what each rank holds of them.
struct TransferSide {
  /// By rank. Tensors that lie alike should share one, which makes planning faster.
  using Regions = std::vector<std::optional<Region>>;

  /// A `constant` holds nothing of the model. What is `computed` from it cannot be copied.
  enum class Content : std::uint8_t { model, constant, computed };

  struct Tensor {
    std::string name;
    DType dtype = DType::f32;
    Shape shape;
    std::shared_ptr<const Regions> regions;
    /// If there are none, it is the logical tensor of its name.
    std::vector<Patch> patches{};
    Content content = Content::model;
  };

  std::int64_t ranks = 0;
  std::vector<Tensor> tensors;
  /// For each name that means another's values, that name. Both may be held.
  std::map<std::string, std::string> ties{};
  /// The model's config.json, or null.
  Data config{};
};

struct Transfer {
  /// One range for each dim, in the indices of a rank's own dense shard: what a slice of that array takes.
  using Box = std::vector<Range>;

  /// The two boxes have one shape, but for `order` and for dims of size 1. Between two Plans, the fields after
  /// `target_box` are empty.
  struct Copy {
    /// The target's.
    std::string tensor;
    std::int64_t source_rank = 0;
    Box source_box;
    std::int64_t target_rank = 0;
    Box target_box;
    /// Empty if it has the same name.
    std::string source_tensor{};
    /// Of the boxes' slices; empty if all are 1.
    Shape source_steps{};
    Shape target_steps{};
    /// If not empty, the source's box is transposed first, so that its dims come in this order.
    Shape order{};
    /// If not empty, the expression that the target holds for each value `x` of the source, such as `-exp(x)`.
    std::string values{};

    bool operator==(const Copy&) const = default;
  };

  /// A box of the target that holds zeros, such as the padding of a table.
  struct Zeros {
    std::string tensor;
    std::int64_t target_rank = 0;
    Box target_box;

    bool operator==(const Zeros&) const = default;
  };

  /// In the order of the target's tensors. With `zeros`, each element of each target rank is written once.
  std::vector<Copy> copies;
  std::vector<Zeros> zeros{};
  /// The source's tensors that go nowhere, and the target's that are not written.
  std::vector<std::string> dropped{};
  std::vector<std::string> kept{};

  bool operator==(const Transfer&) const = default;
};

struct TransferOptions {
  /// If ranks of the two sides share processes: for each target rank the source rank beside it, or -1. What that one
  /// holds is taken from it, and so need not be sent.
  std::vector<std::int64_t> colocated{};
  /// Patterns, as for `--drop`: of the source's tensors that stay behind, and of the target's that keep their values.
  std::vector<std::string> drop{};
  std::vector<std::string> keep{};
  /// If either is given, only what that rank sends or receives is listed.
  std::optional<std::int64_t> source_rank{};
  std::optional<std::int64_t> target_rank{};
};

/// Each tensor is the logical one of its name.
SHARDWRIGHT_API TransferSide side_of(const Plan& plan);
/// What `split` would write for the job, under its format's names. It reads headers, or only a config.
SHARDWRIGHT_API TransferSide side_of(const Host& host, const Job& job);
/// The same for the model that another side holds, under its library's names, in place of the job's.
SHARDWRIGHT_API TransferSide side_of(const Host& host, const Job& job, const TransferSide& model);
/// For tensors that are named and stacked in any way that their library knows: adds the patches and ties that their
/// config gives them.
SHARDWRIGHT_API TransferSide arranged(const Host& host, TransferSide side);

/// The dtypes may differ. Where several ranks hold an element, the one that has sent the least so far sends it. Throws
/// for a tensor of the target that the source cannot fill, and for one of the source that goes nowhere.
SHARDWRIGHT_API Transfer plan_transfer(const TransferSide& source, const TransferSide& target,
                                       const TransferOptions& options = {});
/// The same between two plans of one model, whose meshes may differ. A tensor that only the source has is passed over.
SHARDWRIGHT_API Transfer plan_transfer(const Plan& source, const Plan& target,
                                       const std::vector<std::int64_t>& colocated = {});

/// A list of tables with the fields of Copy that are not empty. A box is a list of [begin, end] or [begin, end, step].
SHARDWRIGHT_API Data to_data(const Transfer& transfer);
/// That list as `copies`, beside `zeros`, `dropped` and `kept`.
SHARDWRIGHT_API Data to_table(const Transfer& transfer);

SHARDWRIGHT_API Data to_data(const TransferSide& side);
/// Throws for regions and patches that do not fit their tensors.
SHARDWRIGHT_API TransferSide side_from(const Data& data);

}  // namespace shardwright
