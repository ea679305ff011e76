// The middle of a feed-forward block, whichever way its weights are stored.
#pragma once

#include <shardwright/layer.hpp>

namespace shardwright {

inline Value activated(Graph& g, Value x) {
  return g.op("elementwise_unary", {x}, {{"function", g.attributes().at("activation")}});
}

/// activation(gate) × (up + `up_offset`). `limit` first caps the gate from above, and up on both sides.
inline Value gated(Graph& g, Value gate, Value up) {
  const Data& attributes = g.attributes();
  const Data& limit = attributes["limit"];
  if (!limit.is_null()) gate = g.op("rescale", {gate}, {{"max", limit}});
  if (!limit.is_null() || attributes.has("up_offset")) {
    up = g.op(
        "rescale", {up},
        {{"min", limit.is_null() ? Data() : -limit.as_real()}, {"max", limit}, {"shift", attributes["up_offset"]}});
  }
  return g.op("multiply", {activated(g, gate), up});
}

/// Gate and up lie end to end, or with `interleaved` take turns.
inline std::int64_t gate_rounds(const Data& attributes) {
  return attributes.flag("interleaved") ? attributes.at("width").as_count() : 1;
}

inline Value gated(Graph& g, Value gate_up) {
  const std::vector<Value> halves =
      g.ops("split", {gate_up}, {{"axis", -1}, {"num", 2}, {"rounds", gate_rounds(g.attributes())}});
  return gated(g, halves[0], halves[1]);
}

}  // namespace shardwright
