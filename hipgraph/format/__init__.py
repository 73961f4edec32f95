"""Graph files, in hipDNN's binary and JSON forms."""
