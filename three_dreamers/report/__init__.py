"""Tables and learning curves from a tree of run directories."""
