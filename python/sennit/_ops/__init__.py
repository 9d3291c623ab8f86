"""The public functions, a module for each family."""
