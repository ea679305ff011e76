project('traffic', 'cpp', default_options: ['cpp_std=c++20'])

shared_module('traffic', 'traffic.cpp', dependencies: dependency('shardwright'), gnu_symbol_visibility: 'inlineshidden')
