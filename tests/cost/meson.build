cost_tests = files()
