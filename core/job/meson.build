sources = files(
  'adapters.cpp',
  'config_update.cpp',
  'family_choice.cpp',
  'input.cpp',
  'input_plans.cpp',
  'options.cpp',
  'output_naming.cpp',
  'samples.cpp',
  'settings.cpp',
  'stage_plan.cpp',
  'storing.cpp',
  'weights.cpp',
)
