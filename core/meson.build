core_headers = include_directories('.')

core_sources = files(
  'base/data.cpp',
  'base/dtype.cpp',
  'base/error.cpp',
  'base/file.cpp',
  'base/json.cpp',
  'base/parallel.cpp',
  'base/team.cpp',
  'base/text.cpp',
  'base/toml.cpp',
  'sharding/mesh.cpp',
  'sharding/pattern.cpp',
  'sharding/region.cpp',
  'sharding/spec.cpp',
  'sharding/spec_data.cpp',
  'model/assembler.cpp',
  'model/cast.cpp',
  'model/encoded.cpp',
  'model/encoder.cpp',
  'model/expression.cpp',
  'model/expression_parser.cpp',
  'model/family.cpp',
  'model/layer.cpp',
  'model/module.cpp',
  'model/mutator.cpp',
  'model/prefix.cpp',
  'model/tree.cpp',
  'model/variables.cpp',
  'host/host.cpp',
  'host/interfaces.cpp',
  'host/library.cpp',
  'host/plugin_tag.cpp',
  'host/registry.cpp',
  'plan/apply_patterns.cpp',
  'plan/choices.cpp',
  'plan/describe.cpp',
  'plan/feasibility.cpp',
  'plan/groups.cpp',
  'plan/load.cpp',
  'plan/planner.cpp',
  'plan/stages.cpp',
  'spmd/builder.cpp',
  'spmd/engine.cpp',
  'spmd/op.cpp',
  'spmd/program.cpp',
  'spmd/redistribution.cpp',
  'spmd/signature.cpp',
  'spmd/trace.cpp',
  'execute/cluster.cpp',
  'execute/comparison.cpp',
  'execute/executor.cpp',
  'execute/layer_trial.cpp',
  'execute/memory.cpp',
  'execute/op_trial.cpp',
  'execute/thread_pool.cpp',
  'job/adapters.cpp',
  'job/command.cpp',
  'job/commands/forward.cpp',
  'job/commands/inspect.cpp',
  'job/commands/plan.cpp',
  'job/commands/plugins.cpp',
  'job/commands/plugins_test.cpp',
  'job/commands/propagate.cpp',
  'job/commands/verify.cpp',
  'job/commands/verify_report.cpp',
  'job/config_update.cpp',
  'job/family_choice.cpp',
  'job/input_plans.cpp',
  'job/job.cpp',
  'job/options.cpp',
  'job/samples.cpp',
  'job/shards.cpp',
  'job/trees.cpp',
  'job/weights.cpp',
  'capi/capi.cpp',
  'capi/dlpack.cpp',
)

subdir('cost')
subdir('formats')
subdir('pipeline')
core_sources += [cost_sources, format_sources, pipeline_sources]

cli_sources = files('base/text.cpp', 'cli/arguments.cpp', 'cli/completion.cpp', 'cli/main.cpp', 'cli/terminal.cpp')

xxhash = dependency('libxxhash', include_type: 'system')
# Meson does not look in a conda environment, where Boost's headers lie beside fmt's.
boost = dependency('boost', include_type: 'system', required: false)
cpp.has_header('boost/dll/shared_library.hpp', dependencies: [boost, fmt], required: true)
core_dependencies = [
  fmt,
  xxhash,
  boost,
  dependency('dl'),
  dependency('nlohmann_json', include_type: 'system'),
  dependency('threads'),
  dependency('tomlplusplus', include_type: 'system'),
  format_dependencies,
  pipeline_dependencies,
]

# With std::filesystem, Boost.DLL is headers only.
core_arguments = ['-DBOOST_DLL_USE_STD_FS', '-DSHARDWRIGHT_VERSION="@0@"'.format(meson.project_version())]

# Some builds of xxHash can choose vector instructions at run time, which triples its speed.
if cpp.has_header('xxh_x86dispatch.h', dependencies: xxhash) and cpp.has_function(
  'XXH3_64bits_withSeed_dispatch',
  dependencies: xxhash,
)
  core_arguments += '-DSHARDWRIGHT_XXH_DISPATCH'
endif
