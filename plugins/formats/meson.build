# What the formats share is linked into each, so that none depends on another.
format_support = static_library(
  'format_support',
  files(
    'support/archive.cpp',
    'support/distcp.cpp',
    'support/gatherer.cpp',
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

foreach name : ['dcp', 'deepspeed', 'fsdp', 'megatron', 'meta', 'sat', 'sharded_state', 'torch']
  shipped_plugins += shared_module(
    name,
    name + '.cpp',
    dependencies: shardwright_dep,
    link_with: format_support,
    kwargs: plugin_options,
  )
endforeach

namings = ['decoder', 'engine', 'megatron', 'megatron-arguments', 'meta', 'sat', 'sglang', 'sizes', 'torchtitan']
foreach name : namings + ['transformers', 'vllm', 'vllm-legacy']
  shipped_plugins += import('fs').copyfile('namings' / name + '.naming.toml', name + '.naming.toml')
  install_data('namings' / name + '.naming.toml', install_dir: plugin_folder)
endforeach
