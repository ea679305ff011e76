sources = files(
  'c/capi.cpp',
  'c/dlpack.cpp',
  'c/live.cpp',
  'cpp/job.cpp',
  'cpp/live_model.cpp',
  'cpp/merged.cpp',
  'cpp/shards.cpp',
  'cpp/trees.cpp',
)
