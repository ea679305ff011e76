project(
  'shardwright',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.0.0',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=2'],
)

cpp = meson.get_compiler('cpp')
add_project_arguments('-Wshadow', '-Wconversion', '-Wno-sign-conversion', '-Wnon-virtual-dtor', language: 'cpp')
public_headers = include_directories('include')
fmt = dependency('fmt', include_type: 'system')

subdir('core')

# Defined here so that both land at the top of the build folder, with the plugins below.
core = shared_library(
  'shardwright',
  core_sources,
  include_directories: [public_headers, core_headers],
  dependencies: core_dependencies,
  cpp_args: core_arguments,
  gnu_symbol_visibility: 'inlineshidden',
  soversion: '1',
)
shardwright_dep = declare_dependency(link_with: core, include_directories: public_headers)

cli = executable(
  'shardwright',
  cli_sources,
  include_directories: core_headers,
  dependencies: [shardwright_dep, fmt, dependency('CLI11', include_type: 'system')],
)

subdir('plugins')
if get_option('tests')
  subdir('tests')
endif
