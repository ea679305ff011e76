// What the methods share whose weights have a Form. Each only says how its config reads.
#pragma once

#include <shardwright/plugin.hpp>

#include "layout.hpp"
#include "module_names.hpp"
#include "writing/scales.hpp"

namespace shardwright::encodings {

class Scaled : public Encoding {
 public:
  std::optional<TensorHeader> weight_in(const TensorHeader& stored, const Data& config) const override;
  std::optional<Packing> packing(const TensorHeader& weight, const Data& config, const Find& stored) const override;
  void decode(const Packing& packing, const Data& config, const std::vector<Array>& packed,
              const Array& weight) const override;
  Holds holds(const TensorHeader& stored) const override;
  Packer packer(const Packing& packing, const Data& config) const override;
  std::vector<std::vector<std::string>> fused(const std::vector<std::string>& weights) const override;

 protected:
  /// Whose arithmetic its weights are written with.
  virtual Quantiser quantiser() const { return Quantiser::plain; }
  /// Those that a stored weight may have under this config. `weight` has the shape of the stored values.
  virtual std::vector<Layout> layouts(const TensorHeader& weight, const Data& config) const = 0;
  /// The one that the config gives a weight of this name and dtype. Nothing if it stays plain.
  virtual std::optional<Layout> layout_by_name(const TensorHeader& weight, const Data& config) const = 0;

  const ModuleNames& names() const { return names_; }

 private:
  ModuleNames names_;
};

void add_compressed_tensors(Registry& registry);
void add_modelopt(Registry& registry);
void add_auto_round(Registry& registry);

}  // namespace shardwright::encodings
