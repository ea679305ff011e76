pipeline_tests = files('recompute_test.cpp', 'schedule_test.cpp', 'solver_test.cpp')
