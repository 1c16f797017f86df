"""Folder runs, on this machine or on Dask."""
