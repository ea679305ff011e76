project('tar', 'cpp', default_options: ['cpp_std=c++20'])

shared_module('tar', 'tar.cpp', dependencies: dependency('shardwright'), gnu_symbol_visibility: 'inlineshidden')
