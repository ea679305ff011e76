"""What a parameter is once it is cut: a DTensor, for any cut."""
