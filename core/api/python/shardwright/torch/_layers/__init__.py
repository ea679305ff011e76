"""What runs at the boundaries of cut modules, under tp and ep."""
