"""Argument parsing and display. Slow imports wait until a command needs them."""
