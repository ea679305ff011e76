sources = files(
  'host.cpp',
  'library.cpp',
  'plugin_tag.cpp',
)
