"""Compiling, loading, allocating and launching: all that differs by vendor on the host."""
