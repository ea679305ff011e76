sources = files(
  'interfaces.cpp',
  'ledger.cpp',
  'pattern.cpp',
  'registry.cpp',
)
