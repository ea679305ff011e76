# With these the compiler may use vector instructions. They change no result.
op_arguments = cpp.get_supported_arguments('-O3', '-fopenmp-simd', '-fno-math-errno', '-fno-trapping-math')
openblas = dependency('openblas', include_type: 'system')

ops = [
  'attend',
  'convolution',
  'delta_rule',
  'elementwise',
  'grid',
  'grouped_product',
  'linear_recurrence',
  'lookup',
  'matmul',
  'ngrams',
  'normalise',
  'packed_images',
  'placeholders',
  'pool_groups',
  'positions',
  'rearrange',
  'reduce',
  'rotary',
  'route',
  'select_keys',
  'selective_scan',
  'spanning_norm',
  'streams',
  'tokens',
]
foreach name : ops
  shipped_plugins += shared_module(
    name,
    name + '.cpp',
    cpp_args: op_arguments,
    dependencies: shardwright_dep,
    kwargs: plugin_options,
  )
endforeach

shipped_plugins += shared_module(
  'blas',
  'blas.cpp',
  cpp_args: op_arguments,
  dependencies: [shardwright_dep, openblas],
  kwargs: lazy_options,
)
