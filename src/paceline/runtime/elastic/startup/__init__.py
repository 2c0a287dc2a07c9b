"""A folder that goes on the path of each launched interpreter, so it holds one module and no more."""
