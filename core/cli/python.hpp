// The command line's tokenizer is Python's `tokenizers` package, in a child process.
#pragma once

#include <string>

namespace shardwright::cli {

/// Runs the tokenizer's script in the Python that SHARDWRIGHT_PYTHON names, or else in the PATH's, with `request` as
/// its input. Returns its output.
std::string ask_python(const std::string& request);

}  // namespace shardwright::cli
