# What the formats share is linked into each, so that none depends on another.
format_support = static_library(
  'format_support',
  files(
    'support/archive.cpp',
    'support/distcp.cpp',
    'support/distcp_writing.cpp',
    'support/excerpts.cpp',
    'support/gatherer.cpp',
    'support/listing.cpp',
    'support/machine.cpp',
    'support/opcodes.cpp',
    'support/pickle.cpp',
    'support/tokens.cpp',
    'support/zip.cpp',
  ),
  include_directories: public_headers,
  dependencies: zlib,
  gnu_symbol_visibility: 'inlineshidden',
)

foreach name : ['dcp', 'deepspeed', 'fsdp', 'meta', 'sat', 'sharded_state', 'torch']
  shipped_plugins += shared_module(
    name,
    name + '.cpp',
    dependencies: shardwright_dep,
    link_with: format_support,
    kwargs: plugin_options,
  )
endforeach

shipped_plugins += shared_module(
  'megatron',
  files('megatron/megatron.cpp', 'megatron/nested_dcp.cpp', 'megatron/rank_files.cpp', 'megatron/torch_dist.cpp'),
  dependencies: shardwright_dep,
  link_with: format_support,
  kwargs: plugin_options,
)

namings = ['decoder', 'engine', 'megatron', 'meta', 'sat', 'sglang', 'sizes', 'torchtitan']
foreach part : ['arguments', 'dense', 'experts', 'fsdp', 'fsdp-local', 'gpt2', 'harmless', 'hybrids', 'te']
  namings += 'megatron-' + part
endforeach
namings += ['engine-experts', 'engine-fp8', 'vllm-ep', 'vllm-hybrids', 'vllm-mixtures', 'vllm-quantised', 'vllm-vision']
foreach name : namings + ['transformers', 'vllm', 'vllm-legacy']
  shipped_plugins += import('fs').copyfile('namings' / name + '.naming.toml', name + '.naming.toml')
  install_data('namings' / name + '.naming.toml', install_dir: plugin_folder)
endforeach
