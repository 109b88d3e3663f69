"""The saved model: its folder, its format and its predictions."""
