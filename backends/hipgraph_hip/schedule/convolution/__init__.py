"""Scheduling a convolution. `family` chooses among its loops."""
