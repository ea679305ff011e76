sources = files(
  'array.cpp',
  'mesh.cpp',
  'plan.cpp',
  'region.cpp',
  'source.cpp',
  'spec.cpp',
  'spec_data.cpp',
)
