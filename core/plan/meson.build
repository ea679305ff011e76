sources = files(
  'apply_patterns.cpp',
  'choices.cpp',
  'describe.cpp',
  'dim_rules.cpp',
  'draft.cpp',
  'feasibility.cpp',
  'groups.cpp',
  'load.cpp',
  'planner.cpp',
  'prediction.cpp',
  'stages.cpp',
)
