"""Where the training loop stands: its windows, updates, epochs and iterations over loaders."""
