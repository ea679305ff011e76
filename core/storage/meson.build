sources = files(
  'access.cpp',
  'hash.cpp',
  'journal.cpp',
  'originals.cpp',
  'renames.cpp',
  'staging.cpp',
)
