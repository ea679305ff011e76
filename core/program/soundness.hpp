// Whether a program that was not traced here can run. Kernels trust their operands, so this comes before any does.
#pragma once

#include <shardwright/program.hpp>

namespace shardwright {

/// Throws, naming the value or the instruction.
void require_valid(const Registry& registry, const Program& program);

/// A weight's shape and spec as it is loaded: without axes of size 1, and with dims of size 1 after its first, up to
/// `dims` in all.
ValueType loaded_type(const Program::Weight& weight, std::size_t dims, const Mesh& mesh);

}  // namespace shardwright
