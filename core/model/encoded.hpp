// A quantised weight. The tree holds the weight that layers know; files and plans hold its packed tensors.
#pragma once

#include <shardwright/encoding.hpp>
#include <shardwright/module.hpp>

namespace shardwright {

/// What all the quantised weights of a model share.
struct Scheme {
  const Encoding& encoding;
  Data config;
  /// Names the encoding and its plugin, for errors.
  std::string credit;
  /// The name of the encoding, and the key that `config` has in the model's.
  std::string method;
  std::string key;
};

class Encoded final : public Source {
 public:
  /// Fills `out` with a region of one of the packed tensors.
  using Reader = std::function<void(const Parameter& packed, const Region& region, std::span<std::byte> out)>;

  void read(const Region& region, std::span<std::byte> out) const override;
  void expect(const Region& region, ReadPlan& plan) const override;
  /// Calls `use` with what decode() would give its reader.
  void for_each_part(const Region& region, const std::function<void(const Parameter&, const Region&)>& use) const;
  /// A region of the weight as f32, from the parts of the packed tensors that it needs.
  void decode(const Region& region, const Reader& reader, std::span<std::byte> out) const;

  /// How dim `d` of packed tensor `t` runs along the weight, as the layer has the weight.
  PackedDim along(std::size_t t, std::size_t d) const;
  /// The elements along a dim of the weight that must stay together.
  std::int64_t group(std::size_t dim) const;

  std::shared_ptr<const Scheme> scheme;
  /// Without names, so that weights of one shape can share it.
  std::shared_ptr<const Packing> packing;
  /// One for each of the packing's.
  std::vector<std::shared_ptr<Parameter>> tensors;
  /// Of the weight, as the encoding has it.
  Shape shape;
  /// Whether the layer has the matrix the other way round.
  bool is_transposed = false;
  /// Whether it is no weight, but one tensor of scales for activations. That is carried as it is, and never run.
  bool is_for_activations = false;
};

/// Turns a quantised weight round if its layer names its dims in the other order than its encoding does.
void orient(Parameter& weight, const std::vector<std::string>& dims);

}  // namespace shardwright
