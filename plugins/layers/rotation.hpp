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
inline double llama3_share(const Data& scaling, double length, double frequency) {
  const double turns = length * frequency / (2 * std::numbers::pi);
  const double low = scaling.at("low_freq_factor").as_real();
  return std::clamp((turns - low) / (scaling.at("high_freq_factor").as_real() - low), 0.0, 1.0);
}

inline double yarn_share(const Data& scaling, double length, double base, double width, double index) {
  const auto index_at = [&](double turns) {
    return width * std::log(length / (2 * std::numbers::pi * turns)) / (2 * std::log(base));
  };
  // As Python tests them: 0 means the default, and a `truncate` that is null is false.
  const auto beta = [&](const char* key, double usual) {
    return scaling.real(key, 0) == 0 ? usual : scaling.real(key, 0);
  };
  const bool whole =
      scaling.flag("truncate", std::ranges::count(scaling.as_table(), "truncate", &Data::Entry::first) == 0);
  const double fast = index_at(beta("beta_fast", 32));
  const double slow = index_at(beta("beta_slow", 1));
  const double low = std::max(whole ? std::floor(fast) : fast, 0.0);
  const double high = std::min(whole ? std::ceil(slow) : slow, width - 1);
  return 1 - std::clamp((index - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
}

inline double yarn_magnitude(double factor, double scale) {
  return factor <= 1 ? 1 : 1 + 0.1 * scale * std::log(factor);
}

inline double yarn_gain(const Data& scaling, double factor) {
  const auto gain = [&](double scale) { return yarn_magnitude(factor, scale); };
  const bool is_ratio = scaling.real("mscale", 0) != 0 && scaling.real("mscale_all_dim", 0) != 0;
  return scaling.real("attention_factor",
                      is_ratio ? gain(scaling.real("mscale", 0)) / gain(scaling.real("mscale_all_dim", 0)) : gain(1));
}

/// LongRoPE lists a factor for each frequency.
inline std::vector<double> slowed(std::vector<double> frequencies, const Data& scaling, const std::string& key) {
  const Data::List& factors = scaling[key].as_list();
  if (factors.size() != frequencies.size()) {
    throw Error(
        "the rotary scaling `longrope` needs " + std::to_string(frequencies.size()) + " numbers in `" + key + "`",
        {.where = scaling.origin()});
  }
  for (std::size_t i = 0; i < factors.size(); ++i) frequencies[i] /= factors[i].as_real();
  return frequencies;
}

inline std::string scaling_type(const Data& rotary) {
  const Data& scaling = rotary["scaling"];
  std::string type = rotary.text("type", scaling.text("rope_type", scaling.text("type", "default")));
  for (const char* key : {"llama_4_scaling_beta", "short_mscale", "full_attention", "sliding_attention"}) {
    if (scaling.has(key))
      throw Error("`" + std::string(key) + "` in the rotary scaling is not implemented",
                  {.where = scaling[key].origin()});
  }
  // Older configs name multimodal positions as a scaling. They change which position a frequency follows, not its
  // speed.
  if (type == "mrope") return "default";
  if (type == "default" || type == "linear" || type == "llama3" || type == "yarn" || type == "longrope" ||
      type == "dynamic" || type == "proportional")
    return type;
  throw Error("the rotary scaling `" + type + "` is not implemented",
              {.where = scaling.origin(), .works = "default, linear, dynamic, llama3, yarn, longrope or proportional"});
}

/// The attributes of the op `rotary`, from a layer's: `base`, `share` of a head, `interleaved`, `scaling`,
/// `max_length`; and `type` and `trained_length`, which override the scaling's own.
inline Data rotation_for(const Data& rotary, std::int64_t head_dim) {
  rotary.allow_only({"base", "share", "interleaved", "scaling", "type", "max_length", "trained_length", "at_end",
                     "offset", "inverse", "axes", "sections", "sections_take_turns", "clipped_to"});
  const Data& scaling = rotary["scaling"];
  const std::string type = scaling_type(rotary);
  const double base = rotary.real("base", 10000);
  // Each axis of a grid turns a part of its own, with the same frequencies.
  const std::int64_t axes = rotary.has("axes") ? rotary["axes"].as_count() : 1;
  if (axes > head_dim) throw Error("a head has fewer elements than there are `axes`");
  const double width = std::floor(static_cast<double>(head_dim) * rotary.real("share", 1) / static_cast<double>(axes));
  if (!(width >= 0 && width <= 65536)) throw Error("the part of a head that is turned must have 0 to 65,536 elements");
  const double length = rotary.real("max_length", 0);
  const double trained = rotary.real("trained_length", scaling.real("original_max_position_embeddings", length));
  std::vector<double> frequencies;
  // An odd width is rounded up to whole pairs.
  for (int i = 0; 2 * i < width && 2 * i + 1 < head_dim; ++i) frequencies.push_back(std::pow(base, -2 * i / width));
  Data attributes{{"head_dim", head_dim}, {"interleaved", rotary.flag("interleaved")}};
  if (type == "proportional") {
    // The pairs span the whole head, and the slowest stand still.
    const auto head = static_cast<double>(head_dim);
    if (head > 65536 || width > head) throw Error("the part of a head that is turned must lie within it");
    frequencies.assign(static_cast<std::size_t>(head_dim / 2), 0);
    for (int i = 0; 2 * i + 1 < width; ++i) frequencies[i] = std::pow(base, -2 * i / head) / scaling.real("factor", 1);
  } else if (type == "dynamic") {
    if (length < 1 || width <= 2)
      throw Error("the rotary scaling `dynamic` needs a `max_length`, and more than one pair to turn",
                  {.where = scaling.origin()});
    attributes.set("dynamic", {{"factor", scaling.at("factor")}, {"length", length}, {"width", width}});
  } else if (type == "longrope") {
    const double factor = scaling.real("factor", length / trained);
    attributes.set("gain", scaling.real("attention_factor",
                                        factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained))));
    attributes.set("short_length", std::llround(trained));
    attributes.set("long_frequencies", slowed(frequencies, scaling, "long_factor"));
    frequencies = slowed(frequencies, scaling, "short_factor");
  } else if (type != "default") {
    const double factor = type == "yarn" ? scaling.real("factor", length / trained) : scaling.at("factor").as_real();
    if (type == "yarn") attributes.set("gain", yarn_gain(scaling, factor));
    for (std::size_t i = 0; i < frequencies.size(); ++i) {
      double kept = 0;
      if (type == "llama3") kept = llama3_share(scaling, trained, frequencies[i]);
      if (type == "yarn") kept = yarn_share(scaling, trained, base, width, static_cast<double>(i));
      frequencies[i] *= kept + (1 - kept) / factor;
    }
  }
  if (axes > 1) attributes.set("sections", std::vector(static_cast<std::size_t>(axes), frequencies.size()));
  const std::vector<double> of_one_axis = frequencies;
  for (std::int64_t axis = 1; axis < axes; ++axis)
    frequencies.insert(frequencies.end(), of_one_axis.begin(), of_one_axis.end());
  attributes.set("frequencies", frequencies);
  // What is turned may be the end of each head.
  if (rotary.flag("at_end")) attributes.set("start", head_dim - 2 * std::ssize(frequencies));
  for (const char* key : {"offset", "inverse", "sections", "sections_take_turns"}) {
    if (rotary.has(key)) attributes.set(key, rotary[key]);
  }
  // Heads of another width, with the frequencies of these.
  if (rotary.has("clipped_to")) {
    attributes.set("head_dim", rotary["clipped_to"]);
    attributes.set("clipped", true);
  }
  return attributes;
}

}  // namespace shardwright
