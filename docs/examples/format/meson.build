project('npy', 'cpp', default_options: ['cpp_std=c++20'])

shared_module('npy', 'npy.cpp', dependencies: dependency('shardwright'), gnu_symbol_visibility: 'inlineshidden')
