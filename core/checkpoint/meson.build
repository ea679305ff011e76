sources = files(
  'config_keys.cpp',
  'description.cpp',
  'dropping.cpp',
  'filling.cpp',
  'json_files.cpp',
  'tensors.cpp',
  'tokenizer.cpp',
  'tree_watch.cpp',
  'vocabulary_rows.cpp',
)
