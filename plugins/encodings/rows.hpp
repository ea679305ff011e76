// Decodes a weight that has a Form, a row at a time.
#pragma once

#include "form.hpp"

namespace shardwright::encodings {

/// As `Encoding::decode`, for a packing that `decodes_as_stored`. Uses vector instructions if the processor has them.
void decode_rows(const Packing& packing, const std::vector<Array>& packed, const Array& weight);

}  // namespace shardwright::encodings
