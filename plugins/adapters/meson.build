shipped_plugins += shared_module(
  'lora',
  ['lora.cpp', 'lora_file.cpp'],
  dependencies: [shardwright_dep, openblas],
  kwargs: plugin_options,
)
