# Each is built as a stranger's would be: from the public headers alone.
plugin_folder = folders['lib'] / 'shardwright/plugins'
stranger_options = {
  'name_prefix': '',
  'gnu_symbol_visibility': 'inlineshidden',
  # clang's sanitizers leave their own symbols to the program.
  'link_args': get_option('b_lundef') ? ['-Wl,-z,defs'] : [],
}
plugin_options = stranger_options + {'install': true, 'install_dir': plugin_folder, 'install_rpath': '$ORIGIN/../..'}
# A part of the host, which a job's `load` cannot leave out.
builtin_options = plugin_options + {'name_suffix': 'builtin.so'}
# Loaded by a plugin once a job needs it: see lazy.hpp.
lazy_options = plugin_options + {'name_suffix': 'lazy.so'}

shipped_plugins = []
layers = [
  'attention',
  'delta_net',
  'embedding',
  'experts',
  'gated_recurrence',
  'group_pool',
  'grouped_linear',
  'hyper_connection',
  'latent_attention',
  'lightning_attention',
  'linear',
  'mlp',
  'moe',
  'ngram_embedding',
  'norm',
  'short_convolution',
  'state_space',
  'strided_convolution',
]
foreach name : layers
  shipped_plugins += shared_module(
    name,
    'layers' / name + '.cpp',
    dependencies: shardwright_dep,
    kwargs: plugin_options,
  )
endforeach

subdir('encodings')
subdir('formats')
subdir('huggingface')
subdir('ops')
subdir('adapters')
subdir('runtimes')
subdir('storage')
shipped_plugins += shared_module('default', 'strategies/default.cpp', dependencies: shardwright_dep, kwargs: builtin_options)

# A build tree reads the families from the sources, so a file that is added there needs no build.
run_command('ln', '-sfn', meson.current_source_dir() / 'families', meson.current_build_dir() / 'families', check: true)
install_subdir('families', install_dir: plugin_folder, strip_directory: true)

foreach conventions : ['arrangements.conventions.toml', 'huggingface.conventions.toml', 'live.conventions.toml']
  shipped_plugins += import('fs').copyfile('huggingface' / conventions, conventions)
  install_data('huggingface' / conventions, install_dir: plugin_folder)
endforeach

subdir('schedules')
subdir('exporters')
subdir('planning')

alias_target('shipped_plugins', shipped_plugins)
