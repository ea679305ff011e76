project('strategy', 'cpp', default_options: ['cpp_std=c++20'])

foreach name : ['by_size', 'shared_kv']
  shared_module(name, name + '.cpp', dependencies: dependency('shardwright'), gnu_symbol_visibility: 'inlineshidden')
endforeach
