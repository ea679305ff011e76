sources = files(
  'c/capi.cpp',
  'c/dlpack.cpp',
  'c/live.cpp',
  'c/live_files.cpp',
  'c/transfers.cpp',
  'cpp/job.cpp',
  'cpp/live_model.cpp',
  'cpp/live_saving.cpp',
  'cpp/merged.cpp',
  'cpp/shards.cpp',
  'cpp/sides.cpp',
  'cpp/trees.cpp',
)
