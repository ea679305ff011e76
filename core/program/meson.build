sources = files(
  'builder.cpp',
  'engine.cpp',
  'gradients.cpp',
  'holders.cpp',
  'lowering.cpp',
  'op.cpp',
  'program.cpp',
  'program_data.cpp',
  'signature.cpp',
  'soundness.cpp',
  'step_runner.cpp',
  'trace.cpp',
)
