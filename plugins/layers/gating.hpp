// The middle of a feed-forward block, whichever way its weights are stored.
#pragma once

#include <shardwright/error.hpp>
#include <shardwright/layer.hpp>

namespace shardwright {

/// With a `sharpness` of a, this is activation(a x) / a, which makes SiLU x × sigmoid(a x).
inline Value activated(Graph& g, Value x) {
  const double sharpness = g.attributes().real("sharpness", 1);
  if (!(sharpness > 0)) throw Error("`sharpness` must be above 0", {.where = g.attributes()["sharpness"].origin()});
  if (sharpness != 1) x = g.op("rescale", {x}, {{"scale", sharpness}});
  x = g.op("elementwise_unary", {x}, {{"function", g.attributes().at("activation")}});
  return sharpness == 1 ? x : g.op("rescale", {x}, {{"scale", 1 / sharpness}});
}

/// activation(gate) × (up + `up_offset`). `limit` first caps the gate from above, and up on both sides. With
/// `limit_activated` it caps the gate's activation instead.
inline Value gated(Graph& g, Value gate, Value up) {
  const Data& attributes = g.attributes();
  const Data& limit = attributes["limit"];
  const auto capped = [&](Value x) { return limit.is_null() ? x : g.op("rescale", {x}, {{"max", limit}}); };
  gate = attributes.flag("limit_activated") ? capped(activated(g, gate)) : activated(g, capped(gate));
  if (!limit.is_null() || attributes.has("up_offset")) {
    up = g.op(
        "rescale", {up},
        {{"min", limit.is_null() ? Data() : -limit.as_real()}, {"max", limit}, {"shift", attributes["up_offset"]}});
  }
  return g.op("multiply", {gate, up});
}

/// Gate and up lie end to end, or with `interleaved` take turns.
inline std::int64_t gate_rounds(const Data& attributes) {
  return attributes.flag("interleaved") ? attributes.at("width").as_count() : 1;
}

/// x → gate and up, or up alone. `through` applies the projection of a role.
template <class Projection>
std::vector<Value> widened(Graph& g, Projection through) {
  if (g.has("gate_up"))
    return g.ops("split", {through("gate_up")}, {{"axis", -1}, {"num", 2}, {"rounds", gate_rounds(g.attributes())}});
  if (g.has("gate")) return {through("gate"), through("up")};
  return {through("up")};
}

/// gate and up, or up alone → what `down` takes
inline Value activated(Graph& g, const std::vector<Value>& wide) {
  return wide.size() == 1 ? activated(g, wide[0]) : gated(g, wide[0], wide[1]);
}

}  // namespace shardwright
