sources = files(
  'cluster.cpp',
  'comparison.cpp',
  'executor.cpp',
  'layer_trial.cpp',
  'memory.cpp',
  'op_trial.cpp',
  'thread_pool.cpp',
)
