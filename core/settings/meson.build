sources = files(
  'options.cpp',
  'settings.cpp',
)
