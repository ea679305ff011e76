sources = files(
  'interfaces.cpp',
  'ledger.cpp',
  'pattern.cpp',
  'recompute.cpp',
  'registry.cpp',
)
