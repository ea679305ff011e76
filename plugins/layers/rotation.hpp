// The frequencies of rotary position embeddings, with the scalings that configs ask for.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <shardwright/data.hpp>
#include <shardwright/error.hpp>
#include <vector>

namespace shardwright {

/// How much of its original speed each frequency keeps: 1 is all, and 0 is slowed by the whole factor.
inline double llama3_share(const Data& scaling, double frequency) {
  const double turns = scaling.at("original_max_position_embeddings").as_real() * frequency / (2 * std::numbers::pi);
  const double low = scaling.at("low_freq_factor").as_real();
  return std::clamp((turns - low) / (scaling.at("high_freq_factor").as_real() - low), 0.0, 1.0);
}

inline double yarn_share(const Data& scaling, double length, double base, double width, double index) {
  const auto index_at = [&](double turns) {
    return width * std::log(length / (2 * std::numbers::pi * turns)) / (2 * std::log(base));
  };
  const bool whole = scaling.flag("truncate", true);
  const double fast = index_at(scaling.real("beta_fast", 32));
  const double slow = index_at(scaling.real("beta_slow", 1));
  const double low = std::max(whole ? std::floor(fast) : fast, 0.0);
  const double high = std::min(whole ? std::ceil(slow) : slow, width - 1);
  return 1 - std::clamp((index - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
}

inline double yarn_gain(const Data& scaling, double factor) {
  const auto gain = [&](double scale) { return factor <= 1 ? 1 : 1 + 0.1 * scale * std::log(factor); };
  const bool is_ratio = scaling.real("mscale", 0) != 0 && scaling.real("mscale_all_dim", 0) != 0;
  return scaling.real("attention_factor",
                      is_ratio ? gain(scaling.real("mscale", 0)) / gain(scaling.real("mscale_all_dim", 0)) : gain(1));
}

/// The attributes of the op `rotary`, from a layer's: `base`, `share` of a head, `scaling` and `max_length`.
inline Data rotation_for(const Data& rotary, std::int64_t head_dim) {
  rotary.allow_only({"base", "share", "scaling", "max_length"});
  const Data& scaling = rotary["scaling"];
  const std::string type = scaling.text("rope_type", scaling.text("type", "default"));
  if (type != "default" && type != "linear" && type != "llama3" && type != "yarn") {
    throw Error("the rotary scaling `" + type + "` is not implemented",
                {.where = scaling.origin(), .works = "default, linear, llama3 or yarn"});
  }
  const double base = rotary.real("base", 10000);
  const double factor = type == "default" ? 1 : scaling.at("factor").as_real();
  const double width = std::floor(static_cast<double>(head_dim) * rotary.real("share", 1));
  std::vector<double> frequencies;
  for (int i = 0; 2 * i + 1 < width; ++i) {
    const double frequency = std::pow(base, -2 * i / width);
    double kept = 0;
    if (type == "llama3") kept = llama3_share(scaling, frequency);
    if (type == "yarn")
      kept = yarn_share(scaling, scaling.real("original_max_position_embeddings", rotary.real("max_length", 0)), base,
                        width, i);
    frequencies.push_back(kept * frequency + (1 - kept) * frequency / factor);
  }
  return {{"head_dim", head_dim},
          {"frequencies", frequencies},
          {"gain", type == "yarn" ? yarn_gain(scaling, factor) : 1.0}};
}

}  // namespace shardwright
