shipped_plugins += shared_module(
  'lora',
  ['lora.cpp', 'lora_file.cpp'],
  cpp_args: op_arguments + '-ffp-contract=off',
  dependencies: shardwright_dep,
  kwargs: plugin_options,
)
