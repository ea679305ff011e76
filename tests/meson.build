test_folders = [
  '-DSOURCE_FOLDER="@0@"'.format(meson.project_source_root()),
  '-DBUILD_FOLDER="@0@"'.format(meson.project_build_root()),
]
subdir('fuzz')

# The unit tests reach into the core, so they link its folders. The tests in e2e/ use the real library.
with_internals = {
  'link_whole': core_folders,
  'include_directories': [public_headers, core_headers, planning_headers],
  'cpp_args': test_folders,
  'export_dynamic': true,
}

executable(
  'unit',
  files(
    'core/main.cpp',
    'core/base_test.cpp',
    'core/embedding_test.cpp',
    'core/host_test.cpp',
    'core/laws_test.cpp',
    'core/model_test.cpp',
    'core/planner_test.cpp',
    'core/program_data_test.cpp',
    'core/program_test.cpp',
    'core/sharding_test.cpp',
    'core/streaming_test.cpp',
    'core/transfer_plan_test.cpp',
    'core/transfer_test.cpp',
    'faults/flips_test.cpp',
    'pipeline/recompute_test.cpp',
    'pipeline/schedule_test.cpp',
    'pipeline/solver_test.cpp',
  ),
  dependencies: [core_dependencies, dependency('doctest', include_type: 'system'), cpp.find_library('rapidcheck'), planning_dependencies],
  link_with: planning_parts,
  override_options: ['optimization=0'],
  kwargs: with_internals,
)

executable('spmd', 'bench/spmd.cpp', dependencies: [core_dependencies, openblas], kwargs: with_internals)
executable('measure', 'bench/measure.cpp')
executable('forbidden_hosts', 'remote/forbidden_hosts.cpp', dependencies: http_dep)
executable('s3_request', 'remote/s3_request.cpp', link_with: s3_addressing, dependencies: s3_dependencies)

executable('allocations', 'faults/allocations.cpp', dependencies: [shardwright_dep, dependency('dl')])
shared_module('disk', 'faults/disk.cpp', name_prefix: '', dependencies: dependency('dl'), override_options: ['b_sanitize=none'])

# What a stranger might hand the host, good and bad.
foreach name : ['box', 'commands', 'extras', 'faulty', 'formats', 'history', 'rivals', 'stale', 'strategies']
  shared_module(name, 'plugins' / name + '.cpp', dependencies: shardwright_dep, kwargs: stranger_options)
endforeach
shared_module('adapter', '../docs/examples/layer/adapter.cpp', dependencies: shardwright_dep, kwargs: stranger_options)
shared_module('by_size', '../docs/examples/strategy/by_size.cpp', dependencies: shardwright_dep, kwargs: stranger_options)
shared_module('deepspeed', '../docs/examples/exporter/deepspeed.cpp', dependencies: shardwright_dep, kwargs: stranger_options)
shared_module('mixer', '../docs/examples/state/mixer.cpp', dependencies: shardwright_dep, kwargs: stranger_options)
shared_module('untagged', 'plugins/stale.cpp', cpp_args: '-DUNTAGGED', dependencies: shardwright_dep, kwargs: stranger_options)
shared_module('every_interface', 'data/release-1/plugin.cpp', dependencies: shardwright_dep, kwargs: stranger_options)
