sources = files(
  'adapter_guard.cpp',
  'guard.cpp',
  'identity.cpp',
  'occupant.cpp',
  'shared_folder.cpp',
  'single_files.cpp',
  'writing.cpp',
)
