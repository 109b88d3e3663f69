"""Every option, declared once, and how flags, files and presets are layered."""
