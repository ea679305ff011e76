// One rank's weights in the caller's own memory, with no files in between.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <shardwright/job.hpp>
#include <shardwright/plan.hpp>
#include <shardwright/transfer.hpp>
#include <span>
#include <string>
#include <vector>

namespace shardwright {

/// Tensors by name, dense and row-major. A buffer of the wrong size, or an unknown name, throws.
template <class Byte>
using Buffers = std::map<std::string, std::span<Byte>>;

/// A job's model, cut as the job says; or, if it names no layout, as the checkpoint is. The host must outlive it.
/// Several threads may call it at once.
class SHARDWRIGHT_API Shards {
 public:
  Shards(const Host& host, const Job& job);
  ~Shards();
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;

  const Plan& plan() const;
  /// What the job changes and leaves out between the checkpoint and these tensors, as `split` would list it.
  const Account& account() const;
  const std::vector<std::string>& notes() const;
  const PlannedTensor& tensor(const std::string& name) const;
  /// What `rank` holds of a tensor. Throws if the tensor is on other stages.
  Region region(const std::string& name, std::int64_t rank) const;
  /// As one end of a transfer.
  TransferSide side() const;

  /// Fills the buffers with a rank's shards, from a checkpoint in any layout. What is read is verified first.
  void load(std::int64_t rank, const Buffers<std::byte>& shards, const Callbacks& callbacks = {}) const;

  /// Writes all of one rank's shards into `folder`. Once every rank has, it is a native checkpoint. All must give the
  /// same `tag`, such as the step number, and no other save of this model may: it tells their files apart.
  void save(std::int64_t rank, const Buffers<const std::byte>& shards, const std::filesystem::path& folder,
            const std::string& tag, const Callbacks& callbacks = {}) const;

  /// Copies a rank's shard out of a whole tensor, or into it.
  void cut(const std::string& name, std::int64_t rank, std::span<const std::byte> whole,
           std::span<std::byte> shard) const;
  void join(const std::string& name, std::int64_t rank, std::span<const std::byte> shard,
            std::span<std::byte> whole) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright
