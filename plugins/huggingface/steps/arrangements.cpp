#include "arrangements.hpp"

namespace shardwright::huggingface {

Arrangement arrangement_of(const Registry& /*registry*/, const StateDict& state, Form /*form*/) {
  Arrangement all;
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (!tensor.is_training_state)
      all.push_back({tensor.name, tensor.dtype, tensor.shape, {whole_view(tensor.name, tensor.shape)}});
  }
  return all;
}

}  // namespace shardwright::huggingface
