cost_tests = files()
shared_module('adapter', '../../docs/examples/layer/adapter.cpp', dependencies: shardwright_dep, kwargs: stranger_options)
