sources = files(
  'guard.cpp',
  'identity.cpp',
  'single_files.cpp',
  'writing.cpp',
)
