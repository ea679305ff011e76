project('shared_kv', 'cpp', default_options: ['cpp_std=c++20'])

shared_module('shared_kv', 'shared_kv.cpp', dependencies: dependency('shardwright'), gnu_symbol_visibility: 'inlineshidden')
