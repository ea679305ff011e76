project('deepspeed', 'cpp', default_options: ['cpp_std=c++20'])

shared_module('deepspeed', 'deepspeed.cpp', dependencies: dependency('shardwright'), gnu_symbol_visibility: 'inlineshidden')
