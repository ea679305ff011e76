#include "program/lowering.hpp"

#include <algorithm>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "sharding/axes.hpp"

namespace shardwright {
namespace {

using Axes = std::vector<std::string>;
using Cuts = std::vector<Cut>;

Axes axes_of(const Cuts& cuts) { return cut_axes({{cuts}}); }

Axes except(Axes axes, const Axes& others) {
  std::erase_if(axes, [&](const std::string& axis) { return contains(others, axis); });
  return axes;
}

void extend(Axes& axes, const Axes& more) { axes.insert(axes.end(), more.begin(), more.end()); }

/// The cuts over only their first `axes` axes. A rank then holds what its whole group along the others did.
Cuts outermost(const Cuts& cuts, std::size_t axes) {
  Axes kept = axes_of(cuts);
  kept.resize(axes);
  return without_axes({{cuts}}, [&](const std::string& axis) { return !contains(kept, axis); }).dims.front();
}

/// Whether `test(a's ranges, b's ranges)` holds on every rank.
template <class Test>
bool on_every_rank(std::int64_t size, const Cuts& a, const Cuts& b, const Mesh& mesh, Test test) {
  if (a == b) return true;
  // Just the axes that cut either, so that this takes no longer on a large mesh.
  const Axes used = cut_axes({{a, b}});
  std::vector<Axis> axes = mesh.axes();
  std::erase_if(axes, [&](const Axis& axis) { return !contains(used, axis.name); });
  const Mesh small(std::move(axes));
  for (std::int64_t rank = 0; rank < small.ranks(); ++rank) {
    if (!test(ranges_of(a, size, small, rank), ranges_of(b, size, small, rank))) return false;
  }
  return true;
}

bool covers(std::int64_t size, const Cuts& held, const Cuts& wanted, const Mesh& mesh) {
  return held.empty() ||
         on_every_rank(size, held, wanted, mesh, [](const Ranges& a, const Ranges& b) { return intersect(a, b) == b; });
}

/// How one dim gets from some cuts to others: it is joined over its inner axes, and then perhaps cut again.
struct DimChange {
  Axes joined;
  bool is_cut_again = false;
  Axes cut_over;

  DimChange(std::int64_t size, const Cuts& from, const Cuts& to, const Mesh& mesh) {
    const Axes before = axes_of(from);
    Cuts outer = from;
    for (std::size_t kept = before.size(); !covers(size, outer, to, mesh);) outer = outermost(from, --kept);
    joined = except(before, axes_of(outer));
    is_cut_again = !on_every_rank(size, outer, to, mesh, std::equal_to{});
    if (!is_cut_again) return;
    cut_over = axes_of(to);
    // An outer axis that repeated a head may now cut it.
    const Cuts start = outermost(to, std::min(cut_over.size(), axes_of(outer).size()));
    if (on_every_rank(size, outer, start, mesh, std::equal_to{})) cut_over = except(cut_over, axes_of(start));
  }
};

class Lowering {
 public:
  Lowering(const Shape& shape, Spec from, const Spec& to, const Mesh& mesh)
      : shape_(shape), now_(std::move(from)), to_(to), mesh_(mesh) {}

  std::vector<Reshard> run() && {
    take(sliced());
    take(scattered());
    take(sliced());
    take(reduced());
    if (const Spec middle = traded(); is_trade_then_gather(middle)) take(middle);
    take(to_);
    if (!steps_.empty()) steps_.back().spec = to_;
    return std::move(steps_);
  }

 private:
  void take(Spec next) {
    if (next.partial.empty()) next.reduction = Reduction::sum;
    if (!lie_alike(shape_, now_, next, mesh_)) steps_.push_back(one_collective(shape_, now_, next, mesh_));
    now_ = std::move(next);
  }

  /// Each dim cut as far towards its end as the axes that `may_cut` allow, where no rank lacks anything for that.
  template <class Test>
  Spec narrowed(Test may_cut) const {
    Spec next = now_;
    for (std::size_t d = 0; d < shape_.size(); ++d) {
      const Axes own = axes_of(now_.dims[d]);
      const Axes taken = cut_axes(next);
      const Axes wanted = axes_of(to_.dims[d]);
      const auto stop = std::ranges::find_if_not(wanted, [&](const std::string& axis) {
        return contains(own, axis) || (!contains(taken, axis) && may_cut(axis));
      });
      const Cuts cuts = outermost(to_.dims[d], static_cast<std::size_t>(stop - wanted.begin()));
      if (covers(shape_[d], now_.dims[d], cuts, mesh_)) next.dims[d] = cuts;
    }
    return next;
  }

  Spec sliced() const {
    return narrowed([&](const std::string& axis) { return !contains(now_.partial, axis); });
  }

  Spec scattered() const {
    Spec next = narrowed([&](const std::string& axis) { return contains(now_.partial, axis); });
    next.partial = except(next.partial, cut_axes(next));
    return next;
  }

  /// An axis that is yet to cut the result is left to the last step, which then sums only what each rank wants.
  Spec reduced() const {
    Spec next = now_;
    next.partial = except(now_.partial, except(except(now_.partial, to_.partial), cut_axes(to_)));
    return next;
  }

  /// As at the end, but still cut over the axes that cut nothing then.
  Spec traded() const {
    Spec next = to_;
    for (std::size_t d = 0; d < shape_.size(); ++d) {
      const Axes own = axes_of(now_.dims[d]);
      std::size_t kept = own.size();
      while (kept > 0 && contains(cut_axes(to_), own[kept - 1])) --kept;
      if (kept > 0) next.dims[d] = outermost(now_.dims[d], kept);
    }
    return next;
  }

  bool is_trade_then_gather(const Spec& middle) const {
    Axes axes = cut_axes(middle);
    std::ranges::sort(axes);
    return std::ranges::adjacent_find(axes) == axes.end() &&
           one_collective(shape_, now_, middle, mesh_).collective == Collective::all_to_all &&
           one_collective(shape_, middle, to_, mesh_).collective == Collective::all_gather;
  }

  const Shape& shape_;
  Spec now_;
  const Spec& to_;
  const Mesh& mesh_;
  std::vector<Reshard> steps_;
};

}  // namespace

bool lie_alike(const Shape& shape, const Spec& a, const Spec& b, const Mesh& mesh) {
  if (!std::ranges::is_permutation(a.partial, b.partial)) return false;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (!on_every_rank(shape[d], a.dims[d], b.dims[d], mesh, std::equal_to{})) return false;
  }
  return true;
}

Reshard one_collective(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh) {
  if (const Axes made = except(to.partial, from.partial); !made.empty())
    throw Error("a whole value cannot be made partial over " + made.front());
  Axes reduced = except(from.partial, to.partial);
  Axes joined;
  Axes cut_over;
  bool is_cut_again = false;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (from.dims[d] == to.dims[d]) continue;
    const DimChange change(shape[d], from.dims[d], to.dims[d], mesh);
    extend(joined, change.joined);
    extend(cut_over, change.cut_over);
    is_cut_again = is_cut_again || change.is_cut_again;
  }
  using enum Collective;
  if (reduced.empty() && joined.empty()) return {slice, {}, to};
  if (joined.empty() && !is_cut_again) return {all_reduce, reduced, to};
  if (joined.empty() && std::ranges::is_permutation(reduced, cut_over)) return {reduce_scatter, reduced, to};
  if (reduced.empty() && !is_cut_again) return {all_gather, joined, to};
  if (reduced.empty() && std::ranges::is_permutation(joined, cut_over)) return {all_to_all, joined, to};
  extend(reduced, joined);
  return {copy, reduced, to};
}

std::vector<Reshard> lower_reshard(const Shape& shape, const Spec& from, const Spec& to, const Mesh& mesh) {
  if (lie_alike(shape, from, to, mesh)) return {};
  Reshard only = one_collective(shape, from, to, mesh);
  if (only.collective != Collective::copy) return {std::move(only)};
  return Lowering(shape, from, to, mesh).run();
}

}  // namespace shardwright
