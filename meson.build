project(
  'shardwright',
  'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0.0',
  # Most of a file's time goes into the same templates as its neighbours', so they are compiled together.
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=2', 'unity=on', 'unity_size=64'],
)

cpp = meson.get_compiler('cpp')
add_project_arguments('-Wshadow', '-Wconversion', '-Wno-sign-conversion', '-Wnon-virtual-dtor', language: 'cpp')
public_headers = include_directories('include')
fmt = dependency('fmt', include_type: 'system')

# A wheel holds the same tree as an installation, inside its Python package.
if get_option('wheel')
  python = import('python').find_installation(pure: false)
  prefix = python.get_install_dir() / 'shardwright'
  folders = {'bin': prefix / 'bin', 'lib': prefix / 'lib', 'include': prefix / 'include', 'data': prefix / 'share'}
  bin_to_lib = '../lib'
  lib_to_include = '../include'
  lib_to_data = '../share'
else
  folders = {}
  foreach name : ['bin', 'lib', 'include', 'data']
    folders += {name: get_option(name + 'dir')}
  endforeach
  up = {}
  foreach name : ['bin', 'lib']
    steps = ''
    foreach _ : folders[name].split('/')
      steps += '../'
    endforeach
    up += {name: steps}
  endforeach
  bin_to_lib = up['bin'] / folders['lib']
  lib_to_include = up['lib'] / folders['include']
  lib_to_data = up['lib'] / folders['data']
endif

subdir('core')

# Defined here so that both land at the top of the build folder, with the plugins below.
core = shared_library(
  'shardwright',
  link_whole: core_folders,
  dependencies: core_dependencies,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'core/packaging/exports.map',
  link_depends: 'core/packaging/exports.map',
  soversion: '2',
  install: true,
  install_dir: folders['lib'],
)
shardwright_dep = declare_dependency(link_with: core, include_directories: public_headers)
meson.override_dependency('shardwright', shardwright_dep)

# Planning a large model makes millions of small allocations, and takes 40% less time with mimalloc. Only the command
# gets it: a library must leave the allocator to its program, and a sanitizer brings its own.
wants_mimalloc = get_option('b_sanitize') == 'none' and not get_option('wheel')
mimalloc = wants_mimalloc ? cpp.find_library('mimalloc', required: false) : declare_dependency()

cli = executable(
  'shardwright',
  cli_sources,
  include_directories: core_headers,
  dependencies: [mimalloc, shardwright_dep, fmt, dependency('CLI11', include_type: 'system')],
  install_rpath: '$ORIGIN' / bin_to_lib,
  # meson-python drops install_rpath.
  link_args: get_option('wheel') ? ['-Wl,-rpath,$ORIGIN/' + bin_to_lib] : [],
  install: true,
  install_dir: folders['bin'],
)

subdir('plugins')
subdir('core/packaging')
if get_option('tests')
  subdir('tests')
endif
