sources = files(
  'cluster.cpp',
  'comparison.cpp',
  'decoding.cpp',
  'executor.cpp',
  'joining.cpp',
  'layer_trial.cpp',
  'memory.cpp',
  'op_trial.cpp',
  'redistribution.cpp',
  'sweep.cpp',
)
