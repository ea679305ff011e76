project('clip', 'cpp', default_options: ['cpp_std=c++20'])

shared_module('clip', 'clip.cpp', dependencies: dependency('shardwright'), gnu_symbol_visibility: 'inlineshidden')
