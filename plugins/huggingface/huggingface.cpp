// What Hugging Face's libraries expect of a model: its folder, their cache, its config and its tokenizer.
#include <shardwright/plugin.hpp>

#include "extensions.hpp"

SHARDWRIGHT_PLUGIN("huggingface", registry) {
  shardwright::huggingface::add_format(registry);
  shardwright::huggingface::add_finder(registry);
  shardwright::huggingface::add_library(registry);
  shardwright::huggingface::add_auditor(registry);
}
