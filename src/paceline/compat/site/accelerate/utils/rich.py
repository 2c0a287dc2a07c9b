"""Accelerate's installs rich's tracebacks when it is imported. This one changes nothing."""
