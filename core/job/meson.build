sources = files(
  'adapters.cpp',
  'family_choice.cpp',
  'input.cpp',
  'input_plans.cpp',
  'output_naming.cpp',
  'quantising.cpp',
  'runnable.cpp',
  'samples.cpp',
  'single_files.cpp',
  'stand_ins.cpp',
  'storing.cpp',
  'weights.cpp',
)
