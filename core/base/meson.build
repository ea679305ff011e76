sources = files(
  'data.cpp',
  'dtype.cpp',
  'error.cpp',
  'file.cpp',
  'json.cpp',
  'parallel.cpp',
  'paths.cpp',
  'process_group.cpp',
  'text.cpp',
  'thread_pool.cpp',
  'toml.cpp',
  'toml_text.cpp',
)
