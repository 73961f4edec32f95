"""Scheduling a matmul. `family` chooses among its loops."""
