"""Scheduling attention. `family` chooses among its loops."""
