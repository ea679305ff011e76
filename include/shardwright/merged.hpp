// A model as `merge` would write it, with nothing written: any part of any tensor is read when it is asked for.
#pragma once

#include <cstdint>
#include <memory>
#include <shardwright/job.hpp>
#include <shardwright/state_dict.hpp>
#include <span>
#include <string>
#include <vector>

namespace shardwright {

/// When a read's checksums are judged. One that covers more than the region needs the other bytes too. `later` leaves
/// those to other reads and to verify(), so that no byte is read twice; use no value before verify() has returned.
enum class Verifying : std::uint8_t { now, later };

/// It takes `merge`'s settings, but for those of the output's files. The host must outlive it. Several threads may call
/// it at once.
class SHARDWRIGHT_API Merged {
 public:
  Merged(const Host& host, const Job& job);
  /// For a model in the caller's memory, of which `held` has the config and the tensors' names and shapes. Tensors are
  /// named and grouped as those are, as far as they can be, and any training state is among them.
  Merged(const Host& host, const Job& job, const StateDict& held);
  ~Merged();
  Merged(const Merged&) = delete;
  Merged& operator=(const Merged&) = delete;

  /// The tensors, the config, the files and the account. Take values from read(), which verifies them.
  const StateDict& state() const;
  const std::vector<std::string>& notes() const;
  const StateDict::Tensor& tensor(const std::string& name) const;

  /// Fills `out` with a region of a tensor, dense and row-major.
  void read(const std::string& name, const Region& region, std::span<std::byte> out,
            Verifying when = Verifying::now) const;
  struct Part {
    std::string name;
    Region region;
    std::span<std::byte> out;
  };
  /// The same for many at once, which a distant storage fetches side by side.
  void read(std::span<const Part> parts, Verifying when = Verifying::now) const;
  /// Throws if anything that has been read is damaged, or the checkpoint has changed since it was opened.
  void verify() const;

  /// The bytes of one of its files, such as the config.
  std::string file(const std::string& name) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright
