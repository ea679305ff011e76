shipped_plugins += shared_module('default', 'default.cpp', dependencies: shardwright_dep, kwargs: builtin_options)
