shipped_plugins += shared_module(
  'exporters',
  files('exporters.cpp', 'job_file.cpp', 'megatron.cpp', 'mindformers.cpp', 'torchtitan.cpp'),
  dependencies: [shardwright_dep, fmt],
  kwargs: builtin_options,
)
