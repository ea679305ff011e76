#include "job/likeness.hpp"

#include <fmt/format.h>

#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "checkpoint/tensors.hpp"
#include "model/quantiser.hpp"
#include "model/reading.hpp"
#include "registry/blame.hpp"

namespace shardwright {
namespace {

using Lack = Release::Lack;

bool is_packed_alike(const Encoded& a, const Encoded& b) {
  const auto is_same = [](const auto& one, const auto& other) {
    return one->name == other->name && one->dtype == other->dtype;
  };
  return a.scheme->config == b.scheme->config && *a.packing == *b.packing && a.is_transposed == b.is_transposed &&
         std::ranges::equal(a.tensors, b.tensors, is_same);
}

class Likeness {
 public:
  Likeness(const Context& context, const Input& run, StateDict& state)
      : context_(context), run_(run), release_(context, run), state_(state), stored_(parameters_of(run.state())) {}

  void store(const Model& model, HeadCopy copy) && {
    release_.arrange(state_);
    std::map<std::string, Lack> lacked = release_.lacked_by(state_);
    settle_lacks(model, copy, lacked);
    const StoredParameters plain = parameters_of(state_);
    state_.tensors.clear();
    for (const auto& entry : plain) add_own(entry.second);
    add_quantised();
    for (const auto& [name, lack] : lacked) take(*release_.tensors().at(name), lack);

    const bool takes_predictions =
        std::ranges::any_of(lacked, [](const auto& entry) { return entry.second == Lack::prediction_layer; });
    context_.ask<ModelLibrary>().describe_like(release_.input(), takes_predictions, state_);
    exempt_further_weights();
    forget_undone_steps();
  }

 private:
  /// Leaves in `lacked` what is to be taken from the release.
  void settle_lacks(const Model& model, HeadCopy copy, std::map<std::string, Lack>& lacked) {
    const Registry& registry = context_.registry;
    // A quantised head cannot share the table, so quantisers untie it.
    const auto head = lacked.find(release_.vocabulary().head);
    const bool unties = head != lacked.end() && head->second == Lack::none && !run_.is_dropped(head->first) &&
                        is_tied(registry, state_.config) && !is_tied(registry, release_.input().config());
    std::vector<std::string> missing;
    std::erase_if(lacked, [&](const auto& entry) {
      const std::string& name = entry.first;
      if (run_.is_dropped(name) || entry.second == Lack::replaced_head) {
        state_.account.leave_out(name, run_.is_dropped(name) ? "--drop names it" : reason_for(entry.second));
        return true;
      }
      if (entry.second != Lack::none) return false;
      const StateDict::Tensor* tied = tied_to(model, name);
      if (tied == nullptr) missing.push_back(name);
      if (tied != nullptr && (copy == HeadCopy::keep || unties)) {
        state_.account.change(name, fmt::format("a copy of {}, as in the release", tied->name));
        state_.tensors.push_back({name, tied->dtype, tied->shape, tied->source});
      }
      return true;
    });
    if (unties) {
      state_.config = untied(registry, state_.config);
      remove_file(state_, config_name);
      state_.account.change(fmt::format("{}: {}", config_name, config_key(registry, "tie")),
                            "false, as in the release");
    }
    if (missing.empty()) return;
    throw Error(
        fmt::format("{} lacks {} of {}", run_.label(), plural(std::ssize(missing), "tensor"), release_.input().label()),
        {.cause = fmt::format("it has no {}; only a whole tower or prediction layer, and scales for "
                              "activations, are taken from a release",
                              some_of(fold_numbered(missing), 6)),
         .works = "a save of the whole model, and the release that it was trained from; or --drop PATTERN, to "
                  "go without them"});
  }

  const StateDict::Tensor* tied_to(const Model& model, const std::string& name) const {
    if (const auto shared = model.root->find_as<Parameter>(name)) return state_.find(shared->name);
    const bool is_head = name == release_.vocabulary().head && is_tied(context_.registry, state_.config);
    return is_head ? state_.find(release_.vocabulary().table) : nullptr;
  }

  void add(const Parameter& tensor) {
    state_.tensors.push_back({tensor.name, tensor.dtype, tensor.shape(), tensor.source});
  }

  void add_own(const std::shared_ptr<Parameter>& tensor) {
    const auto found = release_.tensors().find(tensor->name);
    if (found == release_.tensors().end()) return add_further(*tensor);
    const Parameter& twin = *found->second;
    if (twin.shape() != tensor->shape() && (twin.encoded || !release_.vocabulary().tensors.contains(twin.name))) {
      throw Error(fmt::format("{} is {}, and the release's is {}", twin.name, bracketed(tensor->shape()),
                              bracketed(twin.shape())),
                  {.works = "the release that it was trained from; or --quantise SCHEME, which needs none"});
    }
    if (!twin.encoded) return add_cast(*tensor, twin.dtype);
    // What no step has touched keeps its codes, which a second rounding might not give again.
    const auto* own = dynamic_cast<const Encoded*>(tensor->source.get());
    if (own == nullptr || !is_packed_alike(*own, *twin.encoded))
      return weights_.push_back({cast(*tensor, release_.dtype()), twin.encoded});
    for (const auto& packed : own->tensors) {
      add(*packed);
      untouched_.insert(packed->name);
    }
    untouched_.insert(twin.name);
  }

  void add_cast(const Parameter& tensor, DType dtype) {
    if (dtype == tensor.dtype || !is_convertible(dtype) || !is_convertible(tensor.dtype)) return add(tensor);
    add(*cast(tensor, dtype));
    const auto before = stored_.find(tensor.name);
    if (before == stored_.end() || before->second->dtype != dtype)
      state_.account.change(tensor.name, fmt::format("cast to {}, as in the release", lower(name_of(dtype))));
  }

  /// One that the release has no place for, such as a head that training untied.
  void add_further(const Parameter& tensor) {
    const bool is_matrix = tensor.dims.size() > 1;
    if (is_matrix) further_weights_.push_back(tensor.name);
    add_cast(tensor, is_matrix ? release_.dtype() : tensor.dtype);
    state_.account.change(tensor.name, "carried, though the release has no such tensor");
  }

  void add_quantised() {
    const auto packed = quantise(weights_);
    for (std::size_t w = 0; w < weights_.size(); ++w) {
      state_.account.change(weights_[w].plain->name, "quantised as in the release");
      for (std::size_t t = 0; t < packed[w].size(); ++t) {
        const bool is_calibrated = weights_[w].form->packing->tensors[t].is_for_activations;
        is_calibrated ? add_calibrated(*packed[w][t]) : add(*packed[w][t]);
      }
    }
  }

  void add_calibrated(const Parameter& scales) {
    const auto own = stored_.find(scales.name);
    if (own != stored_.end() && own->second->dtype == scales.dtype && own->second->shape() == scales.shape())
      return add(*own->second);
    add(scales);
    state_.account.change(scales.name, reason_for(Lack::activation_scales));
  }

  void take(const Parameter& tensor, Lack lack) {
    if (lack == Lack::activation_scales) return add_calibrated(*tensor.encoded->tensors.front());
    require_same_tokens(tensor);
    if (!tensor.encoded) {
      add(tensor);
      return state_.account.change(tensor.name, reason_for(lack));
    }
    for (const auto& packed : tensor.encoded->tensors) {
      add(*packed);
      state_.account.change(packed->name, reason_for(lack));
    }
  }

  void require_same_tokens(const Parameter& tensor) const {
    const Vocabulary& tokens = release_.vocabulary();
    if (!tokens.tensors.contains(tensor.name) || !release_.tensors().contains(tokens.table)) return;
    const StateDict::Tensor* table = state_.find(tokens.table);
    if (table == nullptr || table->shape == release_.tensors().at(tokens.table)->shape()) return;
    throw Error(fmt::format("cannot take {} from the release", tensor.name),
                {.cause = "it has a row for each of the release's tokens, and the run has another number of them",
                 .works = "--drop PATTERN, for the layer that holds it"});
  }

  /// A loader takes every weight for quantised, unless the config says otherwise.
  void exempt_further_weights() {
    const auto encoded =
        std::ranges::find_if(release_.tensors(), [](const auto& entry) { return entry.second->encoded != nullptr; });
    if (further_weights_.empty() || encoded == release_.tensors().end()) return;
    const Scheme& scheme = *encoded->second->encoded->scheme;
    const auto refuse = [&](const std::string& cause) {
      return Error(fmt::format("cannot carry {}", some_of(fold_numbered(further_weights_))),
                   {.cause = "the release is quantised and has no such weight, and " + cause,
                    .works = "--quantise SCHEME in place of --like; or --drop PATTERN, to go without"});
    };
    Data exempting;
    try {
      exempting = scheme.encoding.exempting(scheme.config, further_weights_);
    } catch (...) {
      throw refuse(current_failure());
    }
    if (exempting == scheme.config) return;
    for (const std::string& file : scheme.encoding.files()) {
      if (state_.file(file) != nullptr) throw refuse(fmt::format("its {} does not leave it plain", file));
    }
    state_.config.set(scheme.key, std::move(exempting));
    remove_file(state_, config_name);
  }

  /// On the way the run was dequantised, and lost any copy of a tied table. That is no news of what is there again.
  void forget_undone_steps() {
    std::set<std::string_view> written;
    for (const StateDict::Tensor& tensor : state_.tensors) written.insert(tensor.name);
    std::erase_if(context_.account.changed, [&](const Account::Entry& one) { return untouched_.contains(one.name); });
    for (Account* account : {&context_.account, &state_.account})
      std::erase_if(account->left_out, [&](const Account::Entry& one) { return written.contains(one.name); });
  }

  const Context& context_;
  const Input& run_;
  const Release release_;
  StateDict& state_;
  /// As the run's files have them.
  StoredParameters stored_;
  std::vector<Quantisable> weights_;
  std::vector<std::string> further_weights_;
  std::set<std::string> untouched_;
};

}  // namespace

void store_like(const Context& context, const Input& run, const Model& model, HeadCopy copy, StateDict& state) {
  Likeness(context, run, state).store(model, copy);
}

}  // namespace shardwright
