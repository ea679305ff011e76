sources = files(
  'cluster.cpp',
  'comparison.cpp',
  'executor.cpp',
  'joining.cpp',
  'layer_trial.cpp',
  'memory.cpp',
  'op_trial.cpp',
)
