cost_sources = files()
