core_headers = include_directories('.')

# A folder uses only those before it, and tests/core/test_layers.py holds it to that.
core_order = [
  'base',
  'sharding',
  'registry',
  'settings',
  'storage',
  'transfer',
  'model',
  'plan',
  'checkpoint',
  'program',
  'execute',
  'job',
  'commands',
  'host',
  'api',
]

configure_file(input: 'packaging/places.hpp.in', output: '@BASENAME@', configuration: {'lib_to_data': lib_to_data})
# A build tree reads GPUs and stacks from the sources, so a file that is added there needs no build.
run_command('ln', '-sfn', meson.project_source_root() / 'configs', meson.project_build_root() / 'configs', check: true)

cli_sources = files('cli/arguments.cpp', 'cli/completion.cpp', 'cli/main.cpp', 'cli/python.cpp', 'cli/terminal.cpp')
text_script = import('fs').read('api/python/shardwright/_text.py')
configure_file(input: 'cli/text_script.hpp.in', output: '@BASENAME@', configuration: {'script': text_script})

xxhash = dependency('libxxhash', include_type: 'system')
zlib = dependency('zlib', include_type: 'system')
# Its CRC-32 is several times as fast as zlib's, which serves without it.
libdeflate = dependency('libdeflate', include_type: 'system', required: false)
# Without it, large jobs too go through the page cache.
liburing = dependency('liburing', include_type: 'system', required: false)
# Meson does not look in a conda environment, where Boost's headers lie beside fmt's.
boost = dependency('boost', include_type: 'system', required: false)
cpp.has_header('boost/dll/shared_library.hpp', dependencies: [boost, fmt], required: true)
cpp.has_header('utf8.h', dependencies: fmt, required: true)
core_dependencies = [
  fmt,
  xxhash,
  zlib,
  libdeflate,
  liburing,
  boost,
  dependency('dl'),
  dependency('RapidJSON', include_type: 'system'),
  dependency('threads'),
  dependency('tomlplusplus', include_type: 'system'),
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

if libdeflate.found()
  core_arguments += '-DSHARDWRIGHT_LIBDEFLATE'
endif

# A target for each folder, so that a unity build makes one translation unit of it.
core_folders = []
foreach name : core_order
  subdir(name)
  core_folders += static_library(
    name,
    sources,
    include_directories: [public_headers, core_headers],
    dependencies: core_dependencies,
    cpp_args: core_arguments + (name == 'storage' and liburing.found() ? ['-DSHARDWRIGHT_LIBURING'] : []),
    gnu_symbol_visibility: 'inlineshidden',
    pic: true,
  )
endforeach
