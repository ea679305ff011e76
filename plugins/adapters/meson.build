shipped_plugins += shared_module(
  'lora',
  ['lora.cpp', 'lora_file.cpp'],
  cpp_args: ['-O3', '-ffp-contract=off'],
  dependencies: shardwright_dep,
  kwargs: plugin_options,
)
