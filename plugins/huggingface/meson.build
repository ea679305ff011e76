# Targets of their own, so that a unity build makes three units of this plugin.
huggingface_folders = static_library(
  'huggingface_folders',
  files(
    'folders/adapter_guard.cpp',
    'folders/bounds.cpp',
    'folders/copies.cpp',
    'folders/descent.cpp',
    'folders/discovery.cpp',
    'folders/file_names.cpp',
    'folders/finder.cpp',
    'folders/format.cpp',
    'folders/hub_cache.cpp',
    'folders/inventory.cpp',
    'folders/library_files.cpp',
    'folders/lifting.cpp',
    'folders/occupant.cpp',
    'folders/references.cpp',
    'folders/run_names.cpp',
    'folders/verl_layout.cpp',
    'folders/weight_names.cpp',
  ),
  include_directories: public_headers,
  dependencies: fmt,
  gnu_symbol_visibility: 'inlineshidden',
)

huggingface_arrangements = static_library(
  'huggingface_arrangements',
  files(
    'arrangements/arrangements.cpp',
    'arrangements/fusions.cpp',
    'arrangements/renames.cpp',
    'arrangements/stacks.cpp',
  ),
  include_directories: public_headers,
  dependencies: fmt,
  gnu_symbol_visibility: 'inlineshidden',
)

shipped_plugins += shared_module(
  'huggingface',
  'huggingface.cpp',
  files(
    'steps/adapted_task.cpp',
    'steps/adapted_vocabulary.cpp',
    'steps/audit.cpp',
    'steps/completeness.cpp',
    'steps/config_keys.cpp',
    'steps/description.cpp',
    'steps/diagnosis.cpp',
    'steps/filling.cpp',
    'steps/library.cpp',
    'steps/likeness.cpp',
    'steps/nested_state.cpp',
    'steps/tensors.cpp',
    'steps/tokenizer.cpp',
    'steps/vocabulary_rows.cpp',
    'steps/wrappers.cpp',
  ),
  dependencies: [shardwright_dep, fmt],
  link_with: [huggingface_folders, huggingface_arrangements],
  kwargs: builtin_options,
)
