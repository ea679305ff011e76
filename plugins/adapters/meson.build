shipped_plugins += shared_module(
  'lora',
  ['folding.cpp', 'lora.cpp', 'lora_changes.cpp', 'lora_file.cpp', 'targets.cpp'],
  cpp_args: op_arguments + '-ffp-contract=off',
  dependencies: shardwright_dep,
  kwargs: plugin_options,
)
shipped_plugins += shared_module(
  'peft',
  ['peft.cpp', 'peft_config.cpp', 'peft_names.cpp', 'peft_parting.cpp'],
  dependencies: [shardwright_dep, fmt],
  kwargs: builtin_options,
)
