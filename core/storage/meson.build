sources = files(
  'access.cpp',
  'guard.cpp',
  'hash.cpp',
  'journal.cpp',
  'local.cpp',
  'location.cpp',
  'originals.cpp',
  'reading.cpp',
  'renames.cpp',
  'shared_folder.cpp',
  'staging.cpp',
  'storage.cpp',
)
