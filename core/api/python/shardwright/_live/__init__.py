"""How a model in a framework's memory is cut, and where its collectives go. Nothing here imports a framework."""
