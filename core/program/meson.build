sources = files(
  'builder.cpp',
  'engine.cpp',
  'op.cpp',
  'program.cpp',
  'redistribution.cpp',
  'signature.cpp',
  'trace.cpp',
)
