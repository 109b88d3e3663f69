"""What the public functions do, from the options to the saved result."""
