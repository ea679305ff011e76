sources = files(
  'capi.cpp',
  'dlpack.cpp',
)
