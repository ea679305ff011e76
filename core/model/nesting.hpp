// Families inside and around others: a tower's within a model, and a multimodal model's around its language model's.
#pragma once

#include "model/assembler.hpp"
#include "model/variables.hpp"

namespace shardwright {

/// In a description that a wrapper was laid over: the roles that it added to the model. They lie outside the prefix.
inline constexpr const char* outer_roles_key = "shardwright.outer";
/// In one that a wrapper could not be laid over: the reason.
inline constexpr const char* unwrapped_key = "shardwright.unwrapped";

/// What a module's entry with a `family` stands for.
struct NestedFamily {
  Data description;
  Data config;
};

/// Both are null if the entry's `family` or `config` is.
NestedFamily nested_family(const Registry& registry, const Data& entry, Variables& variables);

/// A language model's description, with the family laid over it that wraps the type of the config around `config`. It
/// stays as it is if there is none, or if the checkpoint or the config lacks what that one adds.
Data wrapped(Data description, const Data& config, const Assembler& assembler);

/// The outermost paths above the assembler's unclaimed tensors that end in one of `names`, and hold nothing of `root`.
std::vector<std::string> undescribed_towers(const Data& names, const Module& root, const Assembler& assembler);

}  // namespace shardwright
