s3_outputs = static_library(
  's3_outputs',
  files(
    'bucket.cpp',
    'draft.cpp',
    'fragment.cpp',
    'leftovers.cpp',
    'outputs.cpp',
    'publishing.cpp',
    'record.cpp',
    'scratch.cpp',
    'spans.cpp',
    'target.cpp',
    'uploader.cpp',
    'writer.cpp',
  ),
  dependencies: s3_dependencies,
  gnu_symbol_visibility: 'hidden',
)
