"""Flags, layers, the optimizer, fast operators, environments, training and tools."""
