sources = files(
  'job.cpp',
  'shards.cpp',
  'trees.cpp',
)
