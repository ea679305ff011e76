shipped_plugins += shared_module('threads', 'threads.cpp', dependencies: shardwright_dep, kwargs: plugin_options)

mpi = dependency('ompi-c', required: get_option('mpi'), include_type: 'system')
if mpi.found()
  shipped_plugins += shared_module('mpi', 'mpi.cpp', dependencies: shardwright_dep, kwargs: plugin_options)
  shipped_plugins += shared_module(
    'mpi_world',
    'mpi_world.cpp',
    cpp_args: '-DOMPI_SKIP_MPICXX',
    dependencies: [shardwright_dep, mpi, dependency('threads')],
    kwargs: lazy_options,
  )
endif
