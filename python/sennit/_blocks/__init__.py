"""Parts of a layer that each span several operations and library products, in one autograd node.

They save little and compute activations again. Each has a second way, through modules and the
public functions, for a tracer and for modules that must be called.
"""
