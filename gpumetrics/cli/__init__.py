"""The command line compares the models in files."""
