"""The commands of `python -m sennit`. Each module has `add_arguments` and `main`."""
