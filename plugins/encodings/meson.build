# Targets of their own, so that a unity build compiles each once.
encoding_parts = []
foreach name, sources : {
  'module_names': ['module_names.cpp'],
  'scaled': ['form.cpp', 'layout.cpp', 'rows.cpp', 'scaled.cpp'],
  'writing': [
    'writing/codes.cpp',
    'writing/fusions.cpp',
    'writing/packer.cpp',
    'writing/recipes.cpp',
    'writing/scales.cpp',
    'writing/schemes.cpp',
  ],
}
  encoding_parts += static_library(
    name,
    sources,
    dependencies: shardwright_dep,
    gnu_symbol_visibility: 'inlineshidden',
    pic: true,
  )
endforeach

foreach name, sources : {
  'fp8': ['compressed_tensors.cpp', 'fp8.cpp', 'modelopt.cpp'],
  'integer': ['auto_round.cpp', 'integer.cpp', 'words.cpp'],
  'mxfp4': ['mxfp4.cpp'],
}
  shipped_plugins += shared_module(
    name,
    sources,
    dependencies: shardwright_dep,
    link_with: encoding_parts,
    kwargs: plugin_options,
  )
endforeach
