# Each is built as a stranger's would be: from the public headers alone.
plugin_options = {
  'name_prefix': '',
  'gnu_symbol_visibility': 'inlineshidden',
  'link_args': '-Wl,-z,defs',
}

shipped_plugins = []
foreach name : ['attention', 'embedding', 'linear', 'mlp', 'norm']
  shipped_plugins += shared_module(
    name,
    'layers' / name + '.cpp',
    dependencies: shardwright_dep,
    kwargs: plugin_options,
  )
endforeach

foreach name : ['gpt2', 'llama']
  configure_file(input: 'families' / name + '.toml', output: name + '.toml', copy: true)
endforeach

subdir('schedules')
