project('mixer', 'cpp', default_options: ['cpp_std=c++20'])

shared_module('mixer', 'mixer.cpp', dependencies: dependency('shardwright'), gnu_symbol_visibility: 'inlineshidden')
