// Joining an adapter to its base model.
#pragma once

#include "job/input.hpp"

namespace shardwright {

/// The job's settings, with `base` filled in from the adapter's own config if the job gives none.
Data with_base(const Context& context, const Input& adapter);

/// With no family, a tree lacks the head that its config ties to the table. This adds that tie if one of the adapter's
/// tensors is for either, so that the adapter can treat them apart.
void show_tied_head(Model& model, const Registry& registry, const Input& base, const Input& adapter);

/// Throws if folding would change a table that is tied to a head which the tree does not show.
void refuse_unseen_tie(const Model& model, const Context& context, const Input& base, const Input& adapter);

/// Makes `state`, which is the base's, that of the model which the adapter was trained on. This and join_adapter() ask
/// the plugin that the adapter's config names, and throw for a key which that does not understand, unless the job
/// allows it.
void fit_base(StateDict& state, const Context& context, const Input& base, const Input& adapter);

void join_adapter(Model& model, const Context& context, const Input& base, const Input& adapter, Joining how);

/// Throws if the adapter was trained on another revision of the model that `model` names.
void require_revision(const Context& context, const Data& model, const Input& opened, const Input& adapter);

}  // namespace shardwright
