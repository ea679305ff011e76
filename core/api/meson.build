sources = files(
  'c/capi.cpp',
  'c/dlpack.cpp',
  'cpp/job.cpp',
  'cpp/merged.cpp',
  'cpp/shards.cpp',
  'cpp/trees.cpp',
)
