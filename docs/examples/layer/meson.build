project('adapter', 'cpp', default_options: ['cpp_std=c++20'])

shared_module('adapter', 'adapter.cpp', dependencies: dependency('shardwright'), gnu_symbol_visibility: 'inlineshidden')
