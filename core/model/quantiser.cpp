// A weight is packed a box at a time, which gives a part of each of its packed tensors. A writer asks for those tensors
// one after the other, so the parts that it has not asked for yet wait in a cache.
#include "model/quantiser.hpp"

#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <shardwright/checked.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "base/buffer.hpp"
#include "model/part_cache.hpp"
#include "registry/blame.hpp"
#include "transfer/joint_source.hpp"
#include "transfer/magnitude.hpp"
#include "transfer/runs.hpp"
#include "transfer/streaming.hpp"

namespace shardwright {
namespace {

/// With its codes, a box of this many 16-bit values stays in a core's L2 cache.
constexpr std::int64_t usual_box_elements = 128 << 10;
/// Where the packed values lie the other way round, a box is read in runs of this length.
constexpr std::int64_t turned_box_columns = 512;
/// A common scale takes a pass of its own. Up to this size, one fetch serves that and the packing.
constexpr std::int64_t max_held_weight_bytes = 64 << 20;

struct PartCaches {
  PartCache values;
  /// Apart, since a byte of these costs far more to compute again.
  PartCache scales;
};

/// Reads a region, as the layer has the weight, and gives its largest magnitude.
float read_finite(const Parameter& plain, const Region& region, std::span<std::byte> out) {
  plain.source->read(region, out);
  const float largest = largest_magnitude(plain.dtype, out);
  if (std::isfinite(largest)) return largest;
  throw Error(fmt::format("cannot quantise {}", plain.name),
              {.cause = fmt::format("it holds {}", std::isnan(largest) ? "NaN" : "infinity"),
               .works = "a checkpoint from before the training diverged"});
}

/// The largest magnitudes that common scales serve, each found when it is first needed.
class CommonRange {
 public:
  void add(std::shared_ptr<const Parameter> plain) { members_.push_back(std::move(plain)); }

  /// At these indices along the first dims.
  float largest(const Shape& place) {
    const std::lock_guard lock(mutex_);
    if (const auto found = known_.find(place); found != known_.end()) return found->second;
    float largest = 0;
    for (const auto& member : members_) largest = std::max(largest, largest_in(*member, place));
    return known_[place] = largest;
  }

 private:
  static float largest_in(const Parameter& plain, const Shape& place) {
    Region region = whole(plain.shape());
    for (std::size_t d = 0; d < place.size(); ++d) region[d] = {{place[d], place[d] + 1}};
    Buffer buffer;
    float largest = 0;
    scan_region(
        region, plain.dtype, [&](const Region& part, ReadPlan& plan) { plain.source->expect(part, plan); },
        [&](const RegionPart& part) {
          largest = std::max(largest, read_finite(plain, part.region, buffer.take(part.bytes.size())));
        });
    return largest;
  }

  std::vector<std::shared_ptr<const Parameter>> members_;
  std::mutex mutex_;
  std::map<Shape, float> known_;
};

class Quantised {
 public:
  Quantised(Quantisable weight, std::shared_ptr<PartCaches> caches)
      : plain_(std::move(weight.plain)), form_(std::move(weight.form)), caches_(std::move(caches)) {
    try {
      require_fit();
      packer_ = form_->scheme->encoding.packer(*form_->packing, form_->scheme->config);
    } catch (...) {
      throw Error(fmt::format("cannot quantise {} ({}): {}", plain_->name, form_->scheme->credit, current_failure()),
                  {.works = "--quantise SCHEME, which has packings of its own"});
    }
    choose_box();
    if (packer_.common) join(std::make_shared<CommonRange>());
  }

  const std::string& name() const { return plain_->name; }
  const Scheme& scheme() const { return *form_->scheme; }
  bool shares_scale() const { return packer_.common && packer_.common->is_shared; }

  void share_scale_of(const Quantised& other) {
    const auto leading = [](const Quantised& one) {
      return Shape(one.form_->shape.begin(), one.form_->shape.begin() + one.packer_.common->leading_dims);
    };
    if (leading(*this) == leading(other)) join(other.common_);
  }

  /// A region of the packed tensor `t`.
  void read(std::size_t t, const Region& region, std::span<std::byte> out) const {
    if (out.empty()) return;
    const Region boxes = boxes_for(t, region);
    const DType dtype = form_->tensors[t]->dtype;
    for (std::int64_t i = 0, all = count(boxes); i < all; ++i) {
      const auto [number, box] = box_at(boxes, i);
      const Region part = part_of(t, box);
      const Region what = intersect(region, part);
      const std::int64_t read_bytes = bytes_of(dtype, count(what));
      if (read_bytes == 0) continue;
      PartCache::Bytes bytes = cache_of(t).take(key_of(t, number), read_bytes);
      if (!bytes) bytes = pack(number, box, t, read_bytes);
      const auto size = static_cast<std::size_t>(bytes_of(dtype, count(part)));
      copy_region(what, dtype, part, {bytes.get(), size}, region, out);
    }
  }

  void expect(std::size_t t, const Region& region, ReadPlan& plan) const {
    if (count(region) == 0) return;
    Region boxes = boxes_for(t, region);
    const auto is_packed = [&](std::int64_t i) { return cache_of(t).has(key_of(t, box_at(boxes, i).first)); };
    if (is_packed(0) && is_packed(count(boxes) - 1)) return;
    for (std::size_t d = 0; d < boxes.size(); ++d) {
      for (Range& range : boxes[d]) range = {range.begin * box_[d], std::min(form_->shape[d], range.end * box_[d])};
    }
    if (common_) {
      Region served = whole(form_->shape);
      std::copy_n(boxes.begin(), packer_.common->leading_dims, served.begin());
      if (bytes_of(plain_->dtype, count(served)) <= max_held_weight_bytes) boxes = std::move(served);
    }
    if (form_->is_transposed) std::ranges::reverse(boxes);
    plain_->source->expect(boxes, plan);
  }

  /// What one box gives of the packed tensor `t`.
  std::int64_t box_bytes(std::size_t t) const {
    const Region first = box_at(whole(Shape(box_.size(), 1)), 0).second;
    return bytes_of(form_->tensors[t]->dtype, count(part_of(t, first)));
  }

 private:
  const std::vector<PackedDim>& dims_of(std::size_t t) const { return form_->packing->tensors[t].dims; }
  PartCache& cache_of(std::size_t t) const { return t == 0 ? caches_->values : caches_->scales; }
  PartCache::Key key_of(std::size_t t, std::int64_t number) const {
    return {this, number * std::ssize(form_->tensors) + static_cast<std::int64_t>(t)};
  }

  void join(std::shared_ptr<CommonRange> common) {
    common_ = std::move(common);
    common_->add(plain_);
  }

  void require_fit() const {
    Shape shape = plain_->shape();
    if (form_->is_transposed) std::ranges::reverse(shape);
    if (shape != form_->shape || shape.size() < 2 || count(shape) == 0)
      throw Error(fmt::format("it is {}, and the packing is for {}", bracketed(shape), bracketed(form_->shape)));
    if (!is_convertible(plain_->dtype)) throw Error(fmt::format("it is {}", name_of(plain_->dtype)));
  }

  /// Whole rows if the values are stored by rows, so that the weight is read in the order of its file.
  void choose_box() {
    const Shape& shape = form_->shape;
    const std::size_t last = shape.size() - 1;
    for (std::size_t d = 0; d <= last; ++d) {
      const std::size_t given = d + packer_.box.size();
      const std::int64_t least = given < shape.size() ? 1 : packer_.box[given - shape.size()];
      box_.push_back(least == 0 ? shape[d] : std::lcm(least, form_->group(form_->is_transposed ? 1 - d : d)));
    }
    const auto grow = [&](std::size_t d, std::int64_t size) {
      box_[d] *= ceil_divide(std::clamp<std::int64_t>(size, 1, shape[d]), box_[d]);
    };
    const auto place = [&](std::size_t d) {
      return std::ranges::find(dims_of(0), static_cast<int>(d), &PackedDim::dim);
    };
    grow(last, place(last - 1) < place(last) ? shape[last] : turned_box_columns);
    grow(last - 1, usual_box_elements / box_[last]);
  }

  /// The numbers, along each of the weight's dims, of the boxes that make a region of a packed tensor. Along a dim that
  /// the tensor does not follow, the first is as good as any.
  Region boxes_for(std::size_t t, const Region& region) const {
    Region boxes(box_.size(), Ranges{{0, 1}});
    for (std::size_t d = 0; d < region.size(); ++d) {
      const PackedDim along = dims_of(t)[d];
      if (along.dim == PackedDim::nothing) continue;
      const auto box_of = [&](std::int64_t index) { return index / along.stored * along.elements / box_[along.dim]; };
      Ranges& numbers = boxes[along.dim] = {};
      for (const Range& range : region[d]) {
        const Range own{std::max(box_of(range.begin), numbers.empty() ? 0 : numbers.back().end),
                        box_of(range.end - 1) + 1};
        if (own.size() > 0) append(numbers, own);
      }
    }
    return boxes;
  }

  /// One of `boxes`, with its number among all the weight's.
  std::pair<std::int64_t, Region> box_at(const Region& boxes, std::int64_t index) const {
    Region box(box_.size());
    std::int64_t number = 0;
    std::int64_t stride = 1;
    for (std::size_t d = box.size(); d-- > 0; index /= count(boxes[d])) {
      const std::int64_t local = index % count(boxes[d]);
      const std::int64_t at = select(boxes[d], {{local, local + 1}}).front().begin;
      box[d] = {{at * box_[d], std::min(form_->shape[d], (at + 1) * box_[d])}};
      number += at * stride;
      stride *= ceil_divide(form_->shape[d], box_[d]);
    }
    return {number, std::move(box)};
  }

  Region part_of(std::size_t t, const Region& box) const {
    Region part = whole(form_->tensors[t]->shape());
    for (std::size_t d = 0; d < part.size(); ++d) {
      const auto [dim, elements, stored] = dims_of(t)[d];
      if (dim == PackedDim::nothing) continue;
      const Range range = box[dim].front();
      part[d] = {
          {range.begin / elements * stored, std::min(count(part[d]), ceil_divide(range.end, elements) * stored)}};
    }
    return part;
  }

  /// Whether `boxes_for` ever gives this box for the tensor.
  bool is_asked(std::size_t t, const Region& box) const {
    for (int d = 0; d < std::ssize(box); ++d) {
      if (box[d].front().begin > 0 && std::ranges::find(dims_of(t), d, &PackedDim::dim) == dims_of(t).end())
        return false;
    }
    return !form_->packing->tensors[t].is_for_activations;
  }

  /// As the encoding has the weight.
  Array read_box(const Region& box, Buffer& buffer) const {
    const DType dtype = plain_->dtype;
    const std::span<std::byte> values = buffer.take(bytes_of(dtype, count(box)));
    if (!form_->is_transposed) {
      read_finite(*plain_, box, values);
    } else {
      Buffer turned;
      const std::span<std::byte> stored = turned.take(std::ssize(values));
      read_finite(*plain_, {box[1], box[0]}, stored);
      Runs(box, box, box, {1, count(box[0])}).copy(dtype, stored, values);
    }
    return {form_->shape, box, shape_of(box), dtype, values.data()};
  }

  float common_largest(const Region& box) const {
    if (!common_) return 0;
    Shape place;
    for (std::size_t d = 0; d < packer_.common->leading_dims; ++d) place.push_back(box[d].front().begin);
    return common_->largest(place);
  }

  /// Gives the part of the tensor `wanted`, of which `read_bytes` are about to be read.
  PartCache::Bytes pack(std::int64_t number, const Region& box, std::size_t wanted, std::int64_t read_bytes) const {
    const float largest = common_largest(box);
    Buffer buffer;
    const Array weight = read_box(box, buffer);
    std::vector<PartCache::Bytes> parts;
    std::vector<Array> packed;
    for (std::size_t t = 0; t < form_->tensors.size(); ++t) {
      const Parameter& tensor = *form_->tensors[t];
      const Region part = part_of(t, box);
      parts.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes_of(tensor.dtype, count(part))));
      packed.push_back({tensor.shape(), part, shape_of(part), tensor.dtype, parts.back().get()});
    }
    try {
      packer_.pack(weight, largest, packed);
    } catch (...) {
      throw Error(fmt::format("cannot quantise {} ({}): {}", plain_->name, form_->scheme->credit, current_failure()));
    }
    for (std::size_t t = 0; t < parts.size(); ++t) {
      if (is_asked(t, box))
        cache_of(t).put(key_of(t, number), parts[t], std::ssize(packed[t].bytes()), t == wanted ? read_bytes : 0);
    }
    return parts[wanted];
  }

  std::shared_ptr<const Parameter> plain_;
  std::shared_ptr<const Encoded> form_;
  std::shared_ptr<PartCaches> caches_;
  Packer packer_;
  /// The sizes of a box. The last along each dim may be smaller.
  Shape box_;
  std::shared_ptr<CommonRange> common_;
};

class PackedSource final : public JointSource {
 public:
  PackedSource(std::shared_ptr<const Quantised> weight, std::size_t tensor)
      : weight_(std::move(weight)), tensor_(tensor) {}

  void read(const Region& region, std::span<std::byte> out) const override { weight_->read(tensor_, region, out); }
  void expect(const Region& region, ReadPlan& plan) const override { weight_->expect(tensor_, region, plan); }

  const void* computation() const override { return weight_.get(); }
  bool is_main() const override { return tensor_ == 0; }
  std::int64_t step_bytes() const override { return weight_->box_bytes(tensor_); }

 private:
  std::shared_ptr<const Quantised> weight_;
  std::size_t tensor_;
};

void share_scales(const std::vector<std::shared_ptr<Quantised>>& weights) {
  std::map<std::string, Quantised*> sharers;
  std::vector<std::string> names;
  for (const auto& weight : weights) {
    if (!weight->shares_scale()) continue;
    sharers[weight->name()] = weight.get();
    names.push_back(weight->name());
  }
  if (names.empty()) return;
  for (const std::vector<std::string>& set : sharers.begin()->second->scheme().encoding.fused(names)) {
    for (std::size_t i = 1; i < set.size(); ++i) sharers.at(set[i])->share_scale_of(*sharers.at(set.front()));
  }
}

}  // namespace

std::vector<std::vector<std::shared_ptr<Parameter>>> quantise(const std::vector<Quantisable>& weights) {
  const auto caches = std::make_shared<PartCaches>();
  std::vector<std::shared_ptr<Quantised>> all;
  std::vector<std::vector<std::shared_ptr<Parameter>>> packed;
  for (const Quantisable& weight : weights) {
    all.push_back(std::make_shared<Quantised>(weight, caches));
    auto& tensors = packed.emplace_back();
    for (std::size_t t = 0; t < weight.form->tensors.size(); ++t) {
      tensors.push_back(std::make_shared<Parameter>(*weight.form->tensors[t]));
      if (!weight.form->packing->tensors[t].is_for_activations)
        tensors.back()->source = std::make_shared<PackedSource>(all.back(), t);
    }
  }
  share_scales(all);
  return packed;
}

}  // namespace shardwright
