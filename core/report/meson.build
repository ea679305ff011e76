sources = files(
  'charts.cpp',
  'page.cpp',
  'sections.cpp',
)
