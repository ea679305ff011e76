#include "checkpoint/namings/copies.hpp"

#include <fmt/format.h>

namespace shardwright {
namespace {

/// The first of the entry's originals that the model has.
template <class Tensor>
const Tensor* original_of(const Data& entry, const std::vector<Tensor>& tensors) {
  for (const std::string& name : entry.at("of").as_texts()) {
    if (const auto found = std::ranges::find(tensors, name, &Tensor::name); found != tensors.end()) return &*found;
  }
  return nullptr;
}

NamePattern pattern_at(const Data& entry, std::string_view key) {
  entry.at(key).as_text();
  return NamePattern::all_in(entry[key]).front();
}

}  // namespace

std::map<std::string, std::string> add_copies(const Convention& convention, Checkpoint& checkpoint) {
  std::map<std::string, std::string> originals;
  std::vector<StoredTensor> copies;
  for (const Data& entry : convention["copy"].as_list()) {
    const StoredTensor* original = original_of(entry, checkpoint.tensors);
    if (original == nullptr || !convention.holds(entry["when"])) continue;
    const NamePattern beside = pattern_at(entry, "beside");
    for (const StoredTensor& tensor : checkpoint.tensors) {
      const auto captures = beside.match(tensor.name);
      if (!captures) continue;
      const std::string name = pattern_at(entry, "name").fill(*captures);
      if (std::ranges::count(checkpoint.tensors, name, &StoredTensor::name) > 0) continue;
      copies.emplace_back(*original).name = name;
      originals[name] = original->name;
      checkpoint.account.change(name, fmt::format("a copy of {}, which the trainer stores once", original->name));
    }
  }
  std::ranges::move(copies, std::back_inserter(checkpoint.tensors));
  return originals;
}

void leave_out_copies(const Convention& convention, StateDict& logical, Work& work) {
  for (const Data& entry : convention["copy"].as_list()) {
    const StateDict::Tensor* original = original_of(entry, logical.tensors);
    if (original == nullptr || !convention.holds(entry["when"])) continue;
    const NamePattern name = pattern_at(entry, "name");
    const auto is_copy = [&](const StateDict::Tensor& tensor) { return name.match(tensor.name).has_value(); };
    for (const StateDict::Tensor& tensor : logical.tensors) {
      if (!is_copy(tensor)) continue;
      if (have_equal_values(tensor, *original, work)) {
        logical.account.leave_out(tensor.name,
                                  fmt::format("a copy of {}, which the trainer stores once", original->name));
      } else {
        logical.account.object(
            tensor.name,
            fmt::format("it differs from {}, and `{}` has one tensor for both", original->name, convention.name()),
            "another format");
      }
    }
    std::erase_if(logical.tensors, is_copy);
  }
}

}  // namespace shardwright
