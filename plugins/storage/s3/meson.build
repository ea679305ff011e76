s3_dependencies = [
  http_dep,
  fmt,
  boost,
  dependency('libcrypto', include_type: 'system'),
  dependency('pugixml', include_type: 'system'),
]
# Where requests go and how they are signed. It sends nothing, so a test can ask it about AWS's own addresses.
s3_addressing = static_library(
  's3_addressing',
  files('keys.cpp', 'profile.cpp', 'settings.cpp', 'signing.cpp'),
  dependencies: s3_dependencies,
  gnu_symbol_visibility: 'hidden',
)
subdir('outputs')

shipped_plugins += shared_module('s3', 's3.cpp', dependencies: shardwright_dep, kwargs: builtin_options)
shipped_plugins += shared_module(
  's3_volume',
  files(
    'client.cpp',
    'listings.cpp',
    'objects.cpp',
    'refusal.cpp',
    'volume.cpp',
    'watcher.cpp',
  ),
  link_with: [s3_addressing, s3_outputs],
  dependencies: s3_dependencies,
  kwargs: lazy_options,
)
