sources = files(
  'bands.cpp',
  'checksum.cpp',
  'convert.cpp',
  'coverage.cpp',
  'difference.cpp',
  'file_pool.cpp',
  'runs.cpp',
  'sink.cpp',
  'stored_source.cpp',
  'verifier.cpp',
  'writer.cpp',
)
