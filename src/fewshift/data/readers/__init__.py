"""One module for each other tool's label format."""
